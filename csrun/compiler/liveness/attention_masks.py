"""Tracks which attention scores are masked out, from the op that applies the mask to the softmax."""

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules.pointwise import where_taken
from csrun.compiler.liveness.state import MASKED_OUT, LivenessState
from csrun.compiler.microbatching.rules import POINTWISE

# The arguments whose masked-out scores an op is known to pass on.
_PASSED_ON = {
    "_to_copy": ("self",),
    "add": ("self", "other"),
    "baddbmm": ("self",),
    "clamp_min": ("self", "min"),
    "clone": ("self",),
    "masked_fill": ("self", "value"),
    "maximum": ("self", "other"),
    "where": ("self", "other"),
}


def track_attention_masks(graph: Graph, state: LivenessState) -> None:
    """Fill in `state.unmasked_scores`."""
    scores = find_scores(graph)
    for op in graph.ops:
        if not scores.isdisjoint(op.outputs) and not state.is_known(op.result.whole):
            unmasked = _unmasked(op, state) if op.is_static and op.result.size and not op.written else None
            if unmasked is None:
                state.unmasked_scores |= dict.fromkeys(op.outputs, None)
            elif not unmasked.is_full:
                state.unmasked_scores[op.result] = state.to_buffer(unmasked, op.result.whole)


def find_scores(graph: Graph) -> set[Buffer]:
    """Return the buffers that reach a softmax, or an attention op's mask, element for element."""
    scores: set[Buffer] = set()
    for op in reversed(graph.ops):
        if op.name in ("_softmax", "_safe_softmax") or (op.name == "baddbmm" and op.result in scores):
            scores.add(op.args["self"].buffer)
        elif "attention" in op.name and op.args.get("attn_mask"):
            scores.add(op.args["attn_mask"].buffer)
        elif op.result in scores and op.name in (*POINTWISE, "cat", "overwrite", "constant_pad_nd"):
            scores.update(view.buffer for view in op.operands)
    return scores


def _unmasked(op: Op, state: LivenessState) -> Mask | None:
    """Return exactly where the op's result is not masked out, or None if that is not known."""
    masks = {}
    for name in _PASSED_ON.get(op.name, ()):
        if (mask := state.unmasked(op.args[name], op.result.shape)) is None:
            return None
        masks[name] = mask
    scale = op.args.get("beta" if op.name == "baddbmm" else "alpha", 1)
    if not masks or scale != 1:
        return None if _may_have_masked_scores(op, state) else state.full(op.result)
    if len(set(masks.values())) == 1:
        return masks["self"]
    first, second = masks.values()
    if op.name == "add":
        return first & second
    if op.name in ("maximum", "clamp_min"):
        return first | second
    if taken := where_taken(op, state):
        if_true, if_false = (masks[name] & taken[name] for name in taken)
        return if_true | if_false
    return None


def _may_have_masked_scores(op: Op, state: LivenessState) -> bool:
    """Whether the result of an op that is not tracked might hold masked-out scores."""
    if any(view.buffer in state.unmasked_scores for view in op.operands):
        return True
    if any(isinstance(value, float) and abs(value) >= -MASKED_OUT for value in op.args.values()):
        return True
    can_apply_a_mask = op.name in ("add", "baddbmm", "cat", "minimum", "overwrite", "rsub", "sub")
    return can_apply_a_mask and any(v.dtype.is_floating_point and state.is_known(v) for v in op.operands)

"""Follows an attention mask from where it meets the scores to the softmax that turns hidden ones to zeros."""

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op
from csrun.compiler.liveness.facts import HIDDEN, Facts
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules import Pointwise
from csrun.compiler.microbatching.rules import POINTWISE

# The arguments whose hidden scores an op is known to pass on.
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


def find_hidden_scores(graph: Graph, facts: Facts) -> None:
    scores = find_scores(graph)
    for op in graph.ops:
        if not scores.isdisjoint(op.outputs) and not facts.is_given(op.result.whole):
            visible = _visible(op, facts) if op.is_static and op.result.size and not op.written else None
            if visible is None:
                facts.visibles |= dict.fromkeys(op.outputs, None)
            elif not visible.is_full:
                facts.visibles[op.result] = facts.in_memory(visible, op.result.whole)


def find_scores(graph: Graph) -> set[Buffer]:
    """What reaches a softmax or an attention op's mask element for element."""
    scores: set[Buffer] = set()
    for op in reversed(graph.ops):
        if op.name in ("_softmax", "_safe_softmax"):
            scores.add(op.args["self"].buffer)
        elif "attention" in op.name and op.args.get("attn_mask"):
            scores.add(op.args["attn_mask"].buffer)
        elif op.name in (*POINTWISE, "cat", "overwrite", "constant_pad_nd") and op.result in scores:
            scores.update(view.buffer for view in op.operands)
        elif op.name == "baddbmm" and op.result in scores:
            scores.add(op.args["self"].buffer)
    return scores


def _visible(op: Op, facts: Facts) -> Mask | None:
    known = {
        name: facts.visible(value, op.result.shape)
        for name, value in op.args.items()
        if name in _PASSED_ON.get(op.name, ())
    }
    if not known or op.args.get("beta" if op.name == "baddbmm" else "alpha", 1) != 1:
        return None if _may_hide(op, facts) else facts.full(op.result)
    masks = {name: mask for name, mask in known.items() if mask is not None}
    if len(masks) < len(known):
        return None
    first, last = (list(masks.values())[index] for index in (0, -1))
    if first == last:
        return first
    if op.name == "add":
        return first & last
    if op.name in ("maximum", "clamp_min"):
        return first | last
    if choice := Pointwise(op, facts).choice():
        one, other = (masks[name] & taken for name, taken in choice.items())
        return one | other
    return None


def _may_hide(op: Op, facts: Facts) -> bool:
    """Whether an op that is not followed might turn hidden scores into ones that only look ordinary."""
    if any(view.buffer in facts.visibles for view in op.operands):
        return True
    if any(isinstance(value, float) and abs(value) >= -HIDDEN for value in op.args.values()):
        return True
    can_apply_a_mask = op.name in ("add", "baddbmm", "cat", "minimum", "overwrite", "rsub", "sub")
    return can_apply_a_mask and any(v.dtype.is_floating_point and facts.is_given(v) for v in op.operands)

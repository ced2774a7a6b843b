"""Follows an attention mask from where it meets the scores to the softmax that turns hidden ones to zeros."""

from csrun.compiler.buffers import Buffer, View
from csrun.compiler.graph import Graph, Op
from csrun.compiler.liveness.facts import Facts
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules import Pointwise
from csrun.compiler.splitting.rules import POINTWISE


def find_hidden_scores(graph: Graph, facts: Facts) -> None:
    scores = find_scores(graph)
    for op in graph.ops:
        if not scores.isdisjoint(op.outputs) and not facts.is_given(op.result.whole):
            visible = _visible(op, facts) if op.is_static and op.result.size and not op.written else None
            if visible is None or not visible.is_full:
                facts.visibles |= dict.fromkeys(
                    op.outputs, visible and facts.in_memory(visible, op.result.whole)
                )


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
    shape, args = op.result.shape, op.args
    if facts.is_in_setup(op.result.whole) and any(view.step for view in op.operands):
        return None
    if op.name in ("clone", "_to_copy"):
        return facts.visible(args["self"], shape)
    if op.name == "add" and args["alpha"] == 1:
        first, second = (facts.visible(args[name], shape) for name in ("self", "other"))
        return first and second and first & second
    if choice := Pointwise(op, facts).choice():
        (one, if_one), (other, if_other) = (
            (facts.visible(args[n], shape), taken) for n, taken in choice.items()
        )
        if one == other:
            return one
        return one and other and (one & if_one) | (other & if_other)
    # Any other op might turn hidden scores into ones that only look ordinary.
    given = [value for value in args.values() if isinstance(value, float)]
    hides = any(view.buffer in facts.visibles for view in op.operands) or any(
        not mask or not mask.is_full for mask in (facts.visible(number, shape) for number in given)
    )
    return None if hides or _may_carry_a_mask(op, facts) else facts.full(op.result)


def _may_carry_a_mask(op: Op, facts: Facts) -> bool:
    def is_given_float(view: View) -> bool:
        return view.dtype.is_floating_point and facts.is_given(view)

    return op.name in ("sub", "where", "masked_fill", "minimum", "baddbmm", "cat", "overwrite") and any(
        map(is_given_float, op.operands)
    )

"""Liveness rules for elementwise ops."""

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Op
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules.base import Rule
from csrun.compiler.liveness.state import LivenessState

_ZERO_PRESERVING = ("_to_copy", "clone", "div", "dropout", "neg")  # zero wherever their first operand is
# The names of the condition, and of the operands that are taken where it is true and where it is false.
_CONDITIONALS = {"where": ("condition", "self", "other"), "masked_fill": ("mask", "value", "self")}


def where_taken(op: Op, state: LivenessState) -> dict[str, Mask]:
    """For `where` and `masked_fill` with a known condition, return where each operand is taken, by name."""
    if op.name not in _CONDITIONALS:
        return {}
    name, if_true, if_false = _CONDITIONALS[op.name]
    condition = op.args[name].expanded(op.result.shape)
    if not state.is_known(condition):
        return {}
    taken = state.differs(condition)
    return {if_true: taken, if_false: ~taken}


class ShapeOnly(Rule):
    """`full_like` and similar ops, which do not read their operand's values."""

    def nonzero(self) -> list[Mask]:
        return [self.state.full(self.op.result, self.op.args.get("fill_value") != 0)]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        return []


class Pointwise(Rule):
    def applies(self) -> bool:
        return len(self.op.results) == 1

    def nonzero(self) -> list[Mask]:
        name, first = self.op.name, next(iter(self.op.args))
        if taken := where_taken(self.op, self.state):
            if_true, if_false = (taken[operand] & self._nonzero(operand) for operand in taken)
            return [if_true | if_false]
        if name == "mul":
            return [self._nonzero("self") & self._nonzero("other")]
        if name in ("add", "sub", "where"):
            return [self._nonzero("self") | self._nonzero("other")]
        if name == "masked_fill":
            return [self._nonzero("self") | self._nonzero("value")]
        if name in _ZERO_PRESERVING or first.startswith("grad_out"):
            return [self._nonzero(first)]
        return []

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        op, state = self.op, self.state
        nonzero = state.nonzero(op.result.whole)
        if len(op.result.shape) > 2 and op.result.shape[-1] > 1:  # computing a row is cheaper than clearing
            nonzero = nonzero.any(op.result.whole.innermost_axis)
        live, taken = needs[0] & nonzero, where_taken(op, state)
        for name, view in op.args.items():
            if isinstance(view, View) and not state.is_in_setup(view):
                read = live & taken[name] if name in taken else live
                state.require(view.expanded(op.result.shape), read & self._affects_result(name), read)
        self._set_rows_mask(live)
        return [live]

    def _nonzero(self, name: str) -> Mask:
        state, value = self.state, self.op.args[name]
        if not isinstance(value, View):
            return state.full(self.op.result, value != 0)
        view = value.expanded(self.op.result.shape)
        return state.nonzero_factor(view) if self.op.name == "mul" else state.nonzero(view)

    def _affects_result(self, name: str) -> Mask:
        """Return where the operand's value matters. Elsewhere any finite value gives the same result."""
        op, state = self.op, self.state
        other = "other" if name == "self" else "self"
        if op.name == "mul":
            return self._nonzero(other)
        if op.name == "add" and state.unmasked_scores.get(op.result) is not None:
            own, bias = (state.unmasked(op.args[key], op.result.shape) for key in (name, other))
            if own is not None and bias is not None:
                return bias | ~own  # where both are masked out, the sum overflows to -inf
        return state.full(op.result)

"""The interface of a liveness rule, and the default rule."""

from csrun.compiler.ir.graph import Op
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.state import LivenessState


class Rule:
    """Says where an op's results may be nonzero, and what it needs to compute a part of them.

    This base class is the rule for an unknown op: it needs all of its operands and computes all its results.

    Attributes:
        masks: What `propagate` tells the op's kernel. `rows` and `columns` mark the wanted part of the
            result, and a kernel may compute the rest too, from garbage. `inner`, `queries` and `keys` mark
            the terms of a sum, and a kernel must leave the others out.
    """

    def __init__(self, op: Op, state: LivenessState) -> None:
        self.op, self.state = op, state
        self.masks: dict[str, Mask] = {}

    def applies(self) -> bool:
        return True

    def nonzero(self) -> list[Mask]:
        """Return where each output may be nonzero. One that is left out may be nonzero anywhere."""
        return []

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        """Given where each output is needed, call `state.require` on the operands and fill in `masks`.

        Return where each output is computed. Whatever else is needed must be zero, and will be cleared.
        """
        for view in self.op.operands:
            self.state.require(view)
        return []

    def _set_rows_mask(self, live: Mask) -> None:
        """Set `rows` for an elementwise kernel. It has length 1 on the axes along which it does not vary."""
        result = self.op.result
        if result.dtype.is_floating_point and len(result.shape) > 1 and result.shape[-1] > 1:
            rows = live.any(result.whole.innermost_axis)
            self.masks["rows"] = rows.any(*(a for a in range(1, len(rows.shape)) if not rows.varies(a)))


def negative_axis(dim: int, rank: int) -> int:
    """Count an axis from the end, so that it is also right for a mask, which has one more axis in front."""
    return dim % rank - rank

"""What is known of each tensor: where it may be nonzero, which attention scores it hides, where it is needed.

Every mask here has the micro-batch as its first axis, and then the shape of the view that was asked about.
"""

import math

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, Phase
from csrun.compiler.liveness.masks import Mask, MaskOps
from csrun.compiler.liveness.views import in_memory

aten = torch.ops.aten
# A float32 at or below this swallows any ordinary score that is added to it, as finfo.min and -inf do.
HIDDEN = -3e38
_FILLS = {"zeros": None, "full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}


class Facts:
    def __init__(self, graph: Graph, parts: int) -> None:
        self.parts, self.ops = parts, MaskOps(graph.ops[0].origin)
        self._makers = graph.makers()
        self._per_part = {b for op in graph.ops if op.phase is not Phase.SETUP for b in op.outputs}
        # Every stage computes the masks, so they must not read state that another stage is changing.
        self._from_state = graph.downstream_of([*graph.inputs_of(InputKind.PARAMETER), *graph.writes])
        self._from_batch = graph.downstream_of(graph.inputs_of(InputKind.BATCH))
        # By buffer, in the order of its memory.
        self.nonzeros: dict[Buffer, Mask] = {}
        self.visibles: dict[Buffer, Mask | None] = {}  # None where hidden scores have been lost track of
        self.needs: dict[Buffer, Mask] = {}  # these elements must have their true values
        self.reads: dict[Buffer, Mask] = {}  # and these, a superset, finite ones

    def full(self, tensor: View | Buffer, value: bool = True) -> Mask:
        return self.ops.full((self.parts, *tensor.shape), value)

    def is_in_setup(self, view: View) -> bool:
        return view.buffer not in self._per_part

    def is_given(self, view: View) -> bool:
        """Whether masks can be computed from its values."""
        return self.is_in_setup(view) and view.buffer not in self._from_state and view.is_static

    def is_from_batch(self, view: View) -> bool:
        return self.is_given(view) and view.buffer in self._from_batch

    def differs(self, view: View, value: float = 0) -> Mask:
        """Exactly where a given tensor is not `value`, and everywhere in any other."""
        if not self.is_given(view):
            return self.full(view)
        if view.dtype == torch.bool and value == 0:
            return self.ops.of(view.spread(self.parts))
        return self.ops.compare(aten.ne.Scalar, view.spread(self.parts), value)

    def exceeds(self, view: View, value: float) -> Mask:
        """NaN counts as exceeding, since it must spread as it does in plain PyTorch."""
        return ~self.ops.compare(aten.le.Scalar, view.spread(self.parts), value)

    def nonzero(self, view: View) -> Mask:
        if view.buffer in self.nonzeros:
            return self.through(self.nonzeros[view.buffer], view)
        if not (maker := self._makers.get(view.buffer)):
            return self.full(view)
        if maker.name in _FILLS:
            return self.full(view, maker.args.get(_FILLS[maker.name] or "", 0) != 0)
        if not (maker.forward and view.buffer in self._from_batch):
            return self.full(view)
        nonzero = self.differs(view)  # of a gradient that the labels alone decide
        return nonzero.any(view.innermost_axis).expand(nonzero.shape) if view.rank > 1 else nonzero

    def nonzero_factor(self, view: View) -> Mask:
        """As `nonzero`, but a factor that has one value for each token is looked at, for it may be a mask."""
        is_per_token = view.rank <= 2 or view.strides[-1] == 0
        if is_per_token and self.is_from_batch(view):
            return self.differs(view)
        return self.nonzero(view)

    def visible(self, value: View | float, shape: tuple[int, ...]) -> Mask | None:
        """Exactly where scores are not hidden. None if that is not known."""
        if not isinstance(value, View):
            return self.ops.full((self.parts, *shape), not value <= HIDDEN)
        view = value.expanded(shape)
        if view.buffer in self.visibles:
            known = self.visibles[view.buffer]
            return None if known is None else self.through(known, view)
        can_hide = view.dtype.is_floating_point and self.is_given(view)
        return self.exceeds(view, _hiding_value(view.dtype)) if can_hide else self.full(view)

    def demand(self, view: View, need: Mask | None = None, read: Mask | None = None) -> None:
        """Note that an op needs these elements of a view, or all of them."""
        buffer = view.buffer
        if self.is_in_setup(view) or not buffer.whole.is_static or not buffer.size:
            return
        if not view.is_static:
            view, need = buffer.whole, None
        # A garbage integer could be an index or a divisor.
        if need is None or not (view.dtype.is_floating_point or view.dtype == torch.bool):
            need = read = self.full(view)
        if view.size:
            for known, mask in ((self.needs, need), (self.reads, read or need)):
                mask = self.in_memory(mask, view)
                known[buffer] = known[buffer] | mask if buffer in known else mask

    def through(self, mask: Mask, view: View) -> Mask:
        """What a view shows of a mask over its buffer."""
        step = view.step if self.is_in_setup(view) else view.buffer.size
        return mask.as_strided((self.parts, *view.shape), (step, *view.strides), view.offset)

    def in_memory(self, mask: Mask, view: View) -> Mask:
        buffer, mask = view.buffer, mask.expand((self.parts, *view.shape))
        copies = 1 if self.is_in_setup(view) else self.parts
        if mask.is_full and view.covers_buffer:
            return self.ops.full((copies, buffer.size), True)
        row = max(
            (n for n, stride in zip(buffer.shape, buffer.strides, strict=True) if stride == 1), default=1
        )
        if buffer.shape[-1:] == (1,):
            row = 1
        strides = (buffer.size if copies > 1 else 0, *view.strides)
        return in_memory(mask, strides, view.offset, copies * buffer.size, row).reshape(copies, buffer.size)


def _hiding_value(dtype: torch.dtype) -> float:
    """float16's own minimum is too near to swallow a score."""
    return -math.inf if torch.finfo(dtype).min > HIDDEN else HIDDEN

"""What the analysis has found out about each tensor, which the rules read and add to."""

import math

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, Phase
from csrun.compiler.liveness.masks import Mask, MaskBuilder

aten = torch.ops.aten
# An attention score at or below this, such as finfo.min or -inf, is masked out: adding an ordinary score to
# it changes nothing, and softmax turns it to exactly 0.
MASKED_OUT = -3e38


class LivenessState:
    """Where each tensor may be nonzero, has attention scores that are not masked out, and is needed.

    Every mask has the micro-batch as its first axis. The methods take and return masks in the shape of a
    view. The dicts hold flat masks over a buffer's memory, so that all of its views share them.
    """

    def __init__(self, graph: Graph, num_micro_batches: int) -> None:
        self.num_micro_batches, self.builder = num_micro_batches, MaskBuilder(graph.ops[0].origin)
        self._producers = graph.producers()
        self._after_setup = {b for op in graph.ops if op.phase is not Phase.SETUP for b in op.outputs}
        # Every stage computes the masks, so they must not read what another stage is changing.
        self._from_model = graph.downstream_of([*graph.inputs_of(InputKind.PARAMETER), *graph.writes])
        self._from_batch = graph.downstream_of(graph.inputs_of(InputKind.BATCH))
        self.nonzeros: dict[Buffer, Mask] = {}
        self.unmasked_scores: dict[Buffer, Mask | None] = {}  # None if that could not be tracked
        self.needs: dict[Buffer, Mask] = {}  # the elements that must have their true values
        self.reads: dict[Buffer, Mask] = {}  # the elements that must be finite, a superset

    def full(self, tensor: View | Buffer, value: bool = True) -> Mask:
        return self.builder.full((self.num_micro_batches, *tensor.shape), value)

    def is_in_setup(self, view: View) -> bool:
        return view.buffer not in self._after_setup

    def is_known(self, view: View) -> bool:
        """Whether the setup computes it without the weights, so that masks can be made from its values."""
        return self.is_in_setup(view) and view.buffer not in self._from_model and view.is_static

    def is_known_from_batch(self, view: View) -> bool:
        return self.is_known(view) and view.buffer in self._from_batch

    def differs(self, view: View, value: float = 0) -> Mask:
        """Return exactly where a known tensor is not `value`. For any other tensor, that is everywhere."""
        if not self.is_known(view):
            return self.full(view)
        if view.dtype == torch.bool and value == 0:
            return self.builder.from_view(view.spread(self.num_micro_batches))
        return self.builder.compare(aten.ne.Scalar, view.spread(self.num_micro_batches), value)

    def exceeds(self, view: View, value: float) -> Mask:
        """Return where a known tensor is above `value`, or is NaN, which must spread as in plain PyTorch."""
        return ~self.builder.compare(aten.le.Scalar, view.spread(self.num_micro_batches), value)

    def nonzero(self, view: View) -> Mask:
        """Return where a tensor may be nonzero."""
        if view.buffer in self.nonzeros:
            return self.to_view(self.nonzeros[view.buffer], view)
        if not (maker := self._producers.get(view.buffer)):
            return self.full(view)
        if maker.name == "zeros":
            return self.full(view, False)
        if maker.name in ("full", "full_like", "scalar_tensor"):
            return self.full(view, maker.args["s" if maker.name == "scalar_tensor" else "fill_value"] != 0)
        if not (maker.forward and view.buffer in self._from_batch):
            return self.full(view)
        nonzero = self.differs(view)  # a gradient, which may depend on the labels alone
        return nonzero.any(view.innermost_axis).expand(nonzero.shape) if view.rank > 1 else nonzero

    def nonzero_factor(self, view: View) -> Mask:
        """Like `nonzero`, but if the factor has one value per token, as a mask does, test those values."""
        is_per_token = view.rank <= 2 or view.strides[-1] == 0
        return self.differs(view) if is_per_token and self.is_known_from_batch(view) else self.nonzero(view)

    def unmasked(self, scores: View | float, shape: tuple[int, ...]) -> Mask | None:
        """Return exactly where attention scores are not masked out, or None if that is not known."""
        if not isinstance(scores, View):
            return self.builder.full((self.num_micro_batches, *shape), not scores <= MASKED_OUT)
        view = scores.expanded(shape)
        if view.buffer in self.unmasked_scores:
            mask = self.unmasked_scores[view.buffer]
            return None if mask is None else self.to_view(mask, view)
        if not (view.dtype.is_floating_point and self.is_known(view)):
            return self.full(view)
        # float16's own minimum is too close to 0 to mask a score out.
        return self.exceeds(view, -math.inf if torch.finfo(view.dtype).min > MASKED_OUT else MASKED_OUT)

    def require(self, view: View, need: Mask | None = None, read: Mask | None = None) -> None:
        """Record that an op needs these elements of a view. By default it needs all of them."""
        buffer = view.buffer
        if self.is_in_setup(view) or not buffer.whole.is_static or not buffer.size:
            return
        if not view.is_static:
            view, need = buffer.whole, None
        # Integers are always needed, because garbage could be used as an index or a divisor.
        if need is None or not (view.dtype.is_floating_point or view.dtype == torch.bool):
            need = read = self.full(view)
        if view.size:
            for masks, mask in ((self.needs, need), (self.reads, read or need)):
                mask = self.to_buffer(mask, view)
                masks[buffer] = masks[buffer] | mask if buffer in masks else mask

    def needed(self, buffer: Buffer) -> Mask:
        """Return the elements that have been required so far, in the buffer's shape."""
        if buffer not in self.needs:
            return self.full(buffer, False)
        return self.to_view(self.needs[buffer], buffer.whole)

    def to_view(self, mask: Mask, view: View) -> Mask:
        """Convert a flat mask over the view's buffer to a mask in the view's shape."""
        step = view.step if self.is_in_setup(view) else view.buffer.size
        return mask.as_strided((self.num_micro_batches, *view.shape), (step, *view.strides), view.offset)

    def to_buffer(self, mask: Mask, view: View) -> Mask:
        """Convert a mask in the view's shape to a flat mask over its buffer."""
        buffer, mask = view.buffer, mask.expand((self.num_micro_batches, *view.shape))
        copies = 1 if self.is_in_setup(view) else self.num_micro_batches
        if mask.is_full and view.covers_buffer:
            return self.builder.full((copies, buffer.size), True)
        rows = [length for length, stride in zip(buffer.shape, buffer.strides, strict=True) if stride == 1]
        row = 1 if buffer.shape[-1:] == (1,) else max(rows, default=1)
        strides = (buffer.size if copies > 1 else 0, *view.strides)
        return mask.scatter(strides, view.offset, copies * buffer.size, row).reshape(copies, buffer.size)

"""Writes nested C++ loops over strided views. The loops run on several threads and skip dead rows."""

import math

from csrun.compiler.codegen.cpp.arguments import Arguments
from csrun.compiler.ir.buffers import View

# Threads split a single loop at multiples of this. Otherwise the thread count would decide which elements
# fall in a loop's scalar remainder, which may round differently from its vectorised part.
GRAIN = 64


class LoopNest:
    """Loops over the first view's shape, to which the other views and the mask are broadcast."""

    def __init__(self, views: list[View], mask: View | None, arguments: Arguments) -> None:
        self._views, self._mask, self._arguments = views, mask, arguments
        shape = views[0].shape
        strides = [view.expanded(shape).strides for view in views]
        # The axes along which the mask varies go outermost, in its own order.
        varying = mask.shape if mask else (1,) * len(shape)
        outer = merged_axes(varying, [mask.strides, *strides]) if mask else []
        inner = merged_axes(tuple(n // m for n, m in zip(shape, varying, strict=True)), strides)
        self._loops = [(length, steps[1:]) for length, steps in outer] + inner
        self._masked_loops = len(outer)

    def element(self, view: View) -> str:
        """Return the C++ expression for the view's current element."""
        terms = []
        for depth, (_, strides) in enumerate(self._loops):
            stride = strides[self._views.index(view)]
            if stride == 1 and depth == len(self._loops) - 1:
                terms.append(f"i{depth}")
            elif stride:
                terms.append(f"i{depth} * {self._arguments.size(stride)}")
        return f"{self._arguments.address(view)}[{' + '.join(terms) or 0}]"

    def around(self, body: list[str], work_per_element: int) -> str:
        """Return the loops with `body` inside them."""
        if not self._loops:
            return " ".join(["{", *body, "}"])
        arguments, lengths = self._arguments, [length for length, _ in self._loops]
        ends = list(map(arguments.size, lengths))
        headers = [f"for (long i{d} = 0; i{d} < {end}; ++i{d})" for d, end in enumerate(ends)]
        work = work_per_element * math.prod(lengths[self._masked_loops :])
        if self._mask:
            sizes = arguments.sizes(self._mask.size, work)
            start = [f"for_each_row({arguments.address(self._mask)}, {sizes}, [=](long i0) {{"]
            for d in reversed(range(1, self._masked_loops)):
                start.append(f"const long i{d} = i0 % {ends[d]}; i0 /= {ends[d]};")
            del headers[: self._masked_loops]
        else:
            grain = GRAIN if len(lengths) == 1 else 1
            sizes = arguments.sizes(work, math.ceil(lengths[0] / grain))
            start = [f"parallel({sizes}, [=](long begin, long end) {{"]
            start.append(f"const long last = smaller({ends[0]}, end * {grain});")
            headers[0] = f"for (long i0 = begin * {grain}; i0 < last; ++i0)"
        if headers:
            headers.insert(-1, "#pragma omp simd")
        return "\n".join([*start, *headers, "{", *(f"  {line}" for line in body), "}});"])


def merged_axes(shape: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[tuple[int, list[int]]]:
    """Return (length, strides) for the fewest loops over `shape`, in the first tensor's memory order."""
    loops: list[tuple[int, list[int]]] = []
    for axis in sorted((a for a, length in enumerate(shape) if length > 1), key=lambda a: -strides[0][a]):
        steps = [own[axis] for own in strides]
        if loops and loops[-1][1] == [step * shape[axis] for step in steps]:
            loops[-1] = (loops[-1][0] * shape[axis], steps)
        else:
            loops.append((shape[axis], steps))
    return loops

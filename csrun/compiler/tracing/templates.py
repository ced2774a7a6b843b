"""Avoids tracing the model again for every new shape of batch.

A template is a trace with symbolic sizes. Substituting a new batch's sizes into it is much faster than
running the model. For sequence lengths 9, 5, 12, 4, 16, the first three are traced as usual. A template is
then traced and checked against those three, and it gives the traces for 4 and 16.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import sympy
from torch import Tensor, nn

from csrun.compiler.cache import Fingerprint, fingerprint
from csrun.compiler.ir.buffers import Buffer, Dim, Symbolic, View
from csrun.compiler.ir.graph import Graph, Op
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.symbols import Dimension, Size, Symbols
from csrun.compiler.tracing.trace import Trace, trace
from csrun.data.batch_layout import Layout, Nested, TensorSpec, tensor_specs
from csrun.errors import UserError

log = logging.getLogger(__name__)

# A symbolic trace takes as long as several concrete ones, so a short last batch alone should not cause one.
SHAPES_PER_TEMPLATE = 3
MAX_TEMPLATES, MAX_FAILURES, MAX_MISSES = 8, 2, 64


class Tracer:
    """Returns the trace for each shape of batch: from a template if one fits, else by running the model."""

    def __init__(self, model: nn.Module, request: CompileRequest) -> None:
        self._model, self._request = model, request
        self._templates: list[Template] = []
        self._misses: dict[Layout, Fingerprint] = {}  # recent layouts that no template fitted
        self._failures = 0
        self.harmless: set[tuple[str, str]] = set()  # see `trace`

    def trace(self, layout: Layout, example: Sequence[Tensor] | None = None) -> Trace:
        for template in self._templates:
            if traced := template.instantiate(layout):
                return traced
        traced = trace(self._model, layout, self._request, example=example, harmless=self.harmless)
        if traced.assumptions.guards:
            return traced
        # An empty substitution normalises the strides, so that the graph equals what a template would give.
        traced = replace(traced, graph=_Substitution({})(traced.graph))
        if len(self._templates) < MAX_TEMPLATES and self._failures < MAX_FAILURES:
            if len(self._misses) > MAX_MISSES:
                del self._misses[next(iter(self._misses))]  # the oldest
            self._misses[layout] = fingerprint(traced)
            alike = [other for other in self._misses if _structure(other) == _structure(layout)]
            groups = _varying_dimensions(alike)
            specs = list(tensor_specs(layout))
            # Torch specialises on sizes 0 and 1, so a batch with such a size cannot be the example.
            sizes = [specs[tensor].shape[axis] for (tensor, axis), *_ in groups]
            if len(alike) >= SHAPES_PER_TEMPLATE and min(sizes) > 1:
                self._add_template(layout, groups, {other: self._misses.pop(other) for other in alike})
        return traced

    def _add_template(
        self, example: Layout, groups: list[list[Dimension]], known: dict[Layout, Fingerprint]
    ) -> None:
        try:
            template = Template(self._model, example, groups, self._request, self.harmless)
            template.check(known)
        except Exception as error:  # fall back to concrete traces, which are only slower
            self._failures += 1
            if self._failures == MAX_FAILURES:
                log.info("Each new shape of batch is traced again. %s", str(error).partition("\n")[0])
        else:
            self._templates.append(template)


class Template:
    """A trace with symbolic sizes, and the guards under which it is valid."""

    def __init__(
        self,
        model: nn.Module,
        example: Layout,
        groups: list[list[Dimension]],
        request: CompileRequest,
        harmless: set[tuple[str, str]] | None = None,
    ) -> None:
        self._structure = _structure(example)
        self._symbols = Symbols(example, groups)
        self._trace = trace(model, example, request, self._symbols, harmless=harmless)
        self._guards = self._symbols.guards()

    def check(self, known: dict[Layout, Fingerprint]) -> None:
        """Raise unless the template reproduces the known concrete traces.

        They must be identical, because a resumed run meets the shapes in another order, and may take from a
        template what the first run traced concretely.
        """
        fitted = {layout: traced for layout in known if (traced := self.instantiate(layout))}
        if len(fitted) < 2:
            raise UserError("The model needs a size as a plain number, as `len` and `range` do.")
        if any(fingerprint(traced) != known[layout] for layout, traced in fitted.items()):
            raise UserError("With symbolic sizes the model gives another graph, or other step closures.")

    def instantiate(self, layout: Layout) -> Trace | None:
        """Return the trace for this layout, or None if the layout does not fit or fails a guard."""
        if _structure(layout) != self._structure:
            return None
        values = self._symbols.bind(list(tensor_specs(layout)))
        if values is None or not all(guard.xreplace(values) for guard in self._guards):
            return None
        substitute = _Substitution(values)
        if any(function(*substitute(args)) != result for function, args, result in self._symbols.view_guards):
            return None
        return replace(self._trace, graph=substitute(self._trace.graph))


class _Substitution:
    """Copies a graph, or any piece of one, and replaces each `Size` with its value for one batch."""

    def __init__(self, values: dict[sympy.Symbol, sympy.Integer]) -> None:
        self._numbers: dict[sympy.Expr, int] = {}
        self._values = values
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is Size:
            if value.expression not in self._numbers:
                self._numbers[value.expression] = int(value.expression.xreplace(self._values))
            return self._numbers[value.expression]
        if kind is tuple or kind is list:
            return kind([item if type(item) is int else self(item) for item in value])
        if kind is dict:
            return {self(key): self(item) for key, item in value.items()}
        if kind not in _FIELDS:
            return value
        if id(value) not in self._copies:
            copied = {name: self(getattr(value, name)) for name in _FIELDS[kind]}
            if kind in (View, Buffer) and 1 in copied["shape"]:
                copied["strides"] = _standard_strides(copied["shape"], copied["strides"])
            self._copies[id(value)] = kind(**copied)
        return self._copies[id(value)]


_FIELDS = {kind: [field.name for field in fields(kind)] for kind in (Graph, Op, View, Buffer, Symbolic)}


def _standard_strides(shape: tuple[Dim, ...], strides: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Normalise the arbitrary strides of axes of length 1, which differ in symbolic and concrete traces."""
    if Symbolic in map(type, (*shape, *strides)):
        return strides
    standard, span = list(strides), 1
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            standard[axis] = span
        span = standard[axis] * shape[axis]
    return tuple(standard)


def _structure(layout: Layout) -> Layout:
    """Return the layout with every size set to 0."""
    if isinstance(layout, Nested):
        return layout._replace(items=tuple(map(_structure, layout.items)))
    return layout._replace(shape=(0,) * len(layout.shape)) if isinstance(layout, TensorSpec) else layout


def _varying_dimensions(layouts: list[Layout]) -> list[list[Dimension]]:
    """Return the dimensions that vary between the layouts, in groups whose sizes are always equal."""
    groups: dict[tuple[int, ...], list[Dimension]] = defaultdict(list)
    for tensor, specs in enumerate(zip(*map(tensor_specs, layouts), strict=True)):
        for axis, sizes in enumerate(zip(*(spec.shape for spec in specs), strict=True)):
            if len(set(sizes)) > 1:
                groups[sizes].append((tensor, axis))
    return list(groups.values())

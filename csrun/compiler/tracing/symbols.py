"""Symbolic sizes for some dimensions of a batch, and the guards that a trace puts on them.

A symbol is backed by the size that it has in one example batch. Python that branches on it follows the
example, and torch notes the condition as a guard.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from csrun.compiler.tracing.origins import is_plumbing
from csrun.data.batch_layout import Layout, TensorSpec, tensor_specs
from csrun.system import torch_private
from csrun.system.torch_private import enable_python_dispatcher

Dimension = tuple[int, int]  # a tensor's number in the batch, and an axis
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Size(int):
    """A number in a graph that depends on the symbols. As an int it has its value for the example."""

    expression: sympy.Expr

    def __new__(cls, value: int, expression: sympy.Expr) -> Self:
        size = super().__new__(cls, value)
        size.expression = expression
        return size


class Symbols:
    """Each group of dimensions shares a symbol. With no groups, a trace is for the example alone."""

    def __init__(self, example: Layout, groups: Sequence[Sequence[Dimension]] = ()) -> None:
        self.shape_env = ShapeEnv()
        # Choices that the recorder made from `Size`s: a function, its arguments and its result.
        self.choices: list[tuple[Callable[..., Any], tuple[Any, ...], Any]] = []
        self._specs = list(tensor_specs(example))
        self._sizes: dict[Dimension, Any] = {}
        self._symbols: dict[Dimension, sympy.Symbol] = {}
        for number, group in enumerate(groups):
            tensor, axis = group[0]
            value = self._specs[tensor].shape[axis]
            symbol = self.shape_env.create_symbol(
                value, torch_private.named_symbol_source(f"size{number}"), DimDynamic.DYNAMIC
            )
            self._sizes |= dict.fromkeys(group, self.shape_env.create_symintnode(symbol, hint=value))
            self._symbols |= dict.fromkeys(group, symbol)

    def shape(self, tensor: int) -> list[Any]:
        return [self._sizes.get((tensor, axis), size) for axis, size in enumerate(self._specs[tensor].shape)]

    def choose(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of views, and guard on its result."""
        self.choices.append((function, args, result := function(*args)))
        return result

    def bind(self, specs: Sequence[TensorSpec]) -> dict[sympy.Symbol, sympy.Integer] | None:
        """The symbols' values for a batch of the example's structure, if its sizes fit the example's."""
        values: dict[sympy.Symbol, sympy.Integer] = {}
        for tensor, (spec, example) in enumerate(zip(specs, self._specs, strict=True)):
            for axis, (size, expected) in enumerate(zip(spec.shape, example.shape, strict=True)):
                if (symbol := self._symbols.get((tensor, axis))) is not None:
                    expected = values.setdefault(symbol, sympy.Integer(size))
                if size != expected:
                    return None
        return values

    def guards(self) -> list[sympy.Basic]:
        """All that the traces so far have assumed of the symbols."""
        env, symbols = self.shape_env, set(self._symbols.values())
        guards = [guard.expr for guard in env.guards]
        guards += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        for symbol in symbols:
            bounds = env.var_to_range[symbol]  # from 2 at least, since torch treats 0 and 1 apart
            guards += [symbol >= bounds.lower, symbol <= bounds.upper, sympy.Eq(symbol, env.replace(symbol))]
        return [guard for guard in dict.fromkeys(guards) if guard.free_symbols <= symbols]

    def shape_rules(self) -> AbstractContextManager[Any]:
        """Torch's shape rules in Python keep a symbol where many of those in C++ would fix its value."""
        return enable_python_dispatcher() if self._symbols else nullcontext()

    @contextmanager
    def posing_as_numbers(self) -> Iterator[None]:
        """`isinstance(length, int)` and `str(length)` would tell a symbol from a number, with no guard."""

        def attribute(number: Any, name: str) -> Any:
            if name == "__class__" and is_seen_by_model(number):
                return number.node.pytype
            return object.__getattribute__(number, name)

        def text(number: Any) -> str:
            return repr(number.node.pytype(number)) if is_seen_by_model(number) else str(number.node)

        def is_seen_by_model(number: Any) -> bool:
            return is_backed(number) and not is_plumbing(sys._getframe(2).f_code.co_filename)

        with ExitStack() as stack:
            for kind in SYMBOLIC if self._symbols else ():
                stack.enter_context(patch.multiple(kind, __getattribute__=attribute, __repr__=text))
            yield


def is_backed(number: Any) -> bool:
    """Whether a symbolic number is known for the example, unlike one that depends on tensors' values."""
    return number.node.has_hint()


def depends_on_values(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and not is_backed(number)

"""Symbolic sizes for the dimensions of a batch that vary, such as the sequence length.

Each symbol is "backed" by its size in one example batch. When the model runs `if length > 512`, it takes the
example's branch, and torch records the condition as a guard. The trace is valid for any sizes that pass all
the guards. A size that depends on tensor values, such as the length of `x[x > 0]`, is not backed.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv

from csrun.compiler.tracing.origins import is_framework_file
from csrun.data.batch_layout import Layout, TensorSpec, tensor_specs
from csrun.system import torch_private
from csrun.system.torch_private import enable_python_dispatcher

Dimension = tuple[int, int]  # a tensor's number in the batch, and an axis
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Size(int):
    """An int in the IR that depends on the symbols. Its value is the one for the example batch."""

    expression: sympy.Expr

    def __new__(cls, value: int, expression: sympy.Expr) -> Self:
        size = super().__new__(cls, value)
        size.expression = expression
        return size


class _DecidingShapeEnv(ShapeEnv):
    """A ShapeEnv that asks `decide` for an expression that depends on tensor values, instead of raising."""

    decide: Callable[[sympy.Basic], sympy.Basic] | None = None  # set while the model runs

    def evaluate_expr(self, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if not self.decide:
                raise
        return self.decide(orig_expr)


class Symbols:
    """The symbols of one trace, with its guards.

    Args:
        example: The layout of the batch that backs the symbols.
        groups: The dimensions that vary. Those in one group are always equal, and share a symbol.
            With no groups, the trace is concrete.
    """

    def __init__(self, example: Layout, groups: Sequence[Sequence[Dimension]] = ()) -> None:
        self.shape_env = _DecidingShapeEnv()
        # The guards that `guard_on` added: a function, its arguments and the result that it must give.
        self.view_guards: list[tuple[Callable[..., Any], tuple[Any, ...], Any]] = []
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
        """Return the shape of the batch's tensor of this number, with symbols for the sizes that vary."""
        return [self._sizes.get((tensor, axis), size) for axis, size in enumerate(self._specs[tensor].shape)]

    def guard_on(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of IR views, and guard on its result. Torch cannot see branches on a `Size`."""
        result = function(*args)
        self.view_guards.append((function, args, result))
        return result

    def bind(self, specs: Sequence[TensorSpec]) -> dict[sympy.Symbol, sympy.Integer] | None:
        """Return the symbols' values for another batch, or None if no values give that batch's shapes."""
        values: dict[sympy.Symbol, sympy.Integer] = {}
        for tensor, (spec, example) in enumerate(zip(specs, self._specs, strict=True)):
            for axis, (size, expected) in enumerate(zip(spec.shape, example.shape, strict=True)):
                if (symbol := self._symbols.get((tensor, axis))) is not None:
                    expected = values.setdefault(symbol, sympy.Integer(size))
                if size != expected:
                    return None
        return values

    def guards(self) -> list[sympy.Basic]:
        """Return every condition on the symbols that torch has assumed while tracing."""
        env, symbols = self.shape_env, set(self._symbols.values())
        guards = [guard.expr for guard in env.guards]
        guards += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        for symbol in symbols:
            bounds = env.var_to_range[symbol]  # at least 2, since torch specialises on sizes 0 and 1
            guards += [symbol >= bounds.lower, symbol <= bounds.upper, sympy.Eq(symbol, env.replace(symbol))]
        return [guard for guard in dict.fromkeys(guards) if guard.free_symbols <= symbols]

    def shape_rules(self) -> AbstractContextManager[Any]:
        """Use torch's Python shape functions. Many of the C++ ones would turn a symbol into a constant."""
        return enable_python_dispatcher() if self._symbols else nullcontext()

    @contextmanager
    def posing_as_numbers(self) -> Iterator[None]:
        """Make symbols look like plain numbers to the model's code.

        Otherwise `isinstance(length, int)` would give another answer than in a concrete trace, and no guard
        would record that.
        """

        def attribute(number: Any, name: str) -> Any:
            if name == "__class__" and is_seen_by_model(number):
                return number.node.pytype
            return object.__getattribute__(number, name)

        def is_seen_by_model(number: Any) -> bool:
            return is_backed(number) and not is_framework_file(sys._getframe(2).f_code.co_filename)

        with ExitStack() as stack:
            for kind in SYMBOLIC if self._symbols else ():
                stack.enter_context(patch.object(kind, "__getattribute__", attribute))
            yield


def number_as_tensor(number: Any) -> torch.Tensor:
    dtypes = {torch.SymBool: torch.bool, torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
    return torch.full((), number, dtype=dtypes[type(number)])


def is_backed(number: Any) -> bool:
    """Whether a symbolic number has a known value for the example batch."""
    return number.node.has_hint()


def depends_on_values(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and not is_backed(number)

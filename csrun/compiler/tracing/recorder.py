"""Turns the calls that reach torch's dispatcher into ops.

It sits below autograd, so the backward pass that it sees is the model's own, with custom functions,
hooks, `no_grad` and checkpointing. It follows storages, not tensors, so views and in-place changes need
no rules of their own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, Symbolic, View
from csrun.compiler.ir.graph import GraphInput, InputKind, Op, Origin, overwrite_args
from csrun.compiler.tracing.decompositions import REWRITES
from csrun.compiler.tracing.schemas import by_name, draw_number, functional_form, written_arguments
from csrun.compiler.tracing.symbols import SYMBOLIC, Size, Symbols, depends_on_values, is_backed
from csrun.errors import UserError
from csrun.model_api.host_calls import call_on_host
from csrun.runtime.ops import basic
from csrun.system import torch_private
from csrun.system.torch_private import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    storage_id,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
# These have no result, so they would be pruned. The coordinator makes them, before it saves anything.
_CHECKS = (aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default)


def _is_part(view: View) -> bool:
    return view.buffer.size > 0 and not view.covers_buffer  # an empty buffer was resized for `out=`


def _can_replace(new: View, old: View) -> bool:
    return new.dtype == old.dtype and new.covers_buffer and new.has_strides(old.strides)


class Recorder(TorchDispatchMode):
    def __init__(
        self, locate: Callable[[], Origin], announce: Callable[[Op], None], symbols: Symbols
    ) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.sources: dict[Buffer, GraphInput] = {}
        self.constants: dict[Buffer, Tensor] = {}
        self.current: Any = None  # the operator under way, for error messages
        self._locate, self._announce, self._symbols = locate, announce, symbols
        self._fakes = FakeTensorMode(shape_env=symbols.shape_env)
        self._twins: dict[int, Tensor] = {}  # a flat fake for each storage from outside
        self._contents: dict[int, Buffer] = {}  # what each fake storage holds now
        self._scalars: dict[Any, Buffer] = {}
        self._reinterpreted: set[int] = set()
        self._rewriting: set[Any] = set()
        self._alive: list[Tensor] = []  # a freed storage's key could come back

    def new_source(self, shape: list[Any], dtype: torch.dtype, source: GraphInput) -> Tensor:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        with self._fakes:
            fake = torch.empty_strided(shape, strides, dtype=dtype)
        buffer = Buffer(tuple(self._operand(shape)), tuple(self._operand(strides)), dtype)
        self.sources[buffer] = source
        self._hold(fake, buffer)
        return fake

    def adopt(self, tensor: Tensor, source: GraphInput) -> None:
        """Make the storage of a tensor from outside a source, unless it is one already."""
        if storage_id(tensor) not in self._twins:
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._twins[storage_id(tensor)] = twin = self.new_source([size], tensor.dtype, source)
            self._alive.append(tensor)
            if source.kind is InputKind.CONSTANT:
                self.constants[self._contents[storage_id(twin)]] = tensor

    def view(self, tensor: Tensor) -> View:
        owner = tensor if self._is_ours(tensor) else self._twin(tensor)
        geometry = (tensor.shape, tensor.stride(), [tensor.storage_offset()])
        shape, strides, (offset,) = (tuple(self._operand(numbers)) for numbers in geometry)
        return View(self._contents[storage_id(owner)], shape, strides, offset)

    def assign(self, target: Tensor, value: Tensor) -> None:
        """`target.copy_(value)`: from here on the target's storage holds a new buffer."""
        target, value = self._fake(target), self._fake(value)
        if storage_id(target) in self._reinterpreted:
            raise UserError(
                "It changes in place a tensor that is also viewed as another type. Clone it first."
            )
        if (literal := getattr(target, "constant", None)) is not None:
            self._fakes.fake_tensor_converter.invalidate_constant_aliases(literal)
        with self._fakes:
            new = self.view(value.expand(target.shape))
        old = self.view(target)
        if self._symbols.choose(_is_part, old):
            result = Buffer(old.buffer.shape, old.buffer.strides, old.dtype)
            self._add(basic.overwrite, overwrite_args(old.buffer.whole, new, old), (result,))
        elif self._symbols.choose(_can_replace, new, old):
            result = new.buffer
        else:
            result = Buffer(old.shape, old.strides, old.dtype)
            self._add(aten._to_copy.default, {"self": new, "dtype": old.dtype}, (result,))
        self._hold(target, result)

    def rebind(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value`, after which earlier views of a weight still show the old values."""
        if not self._is_ours(tensor):
            held = self._contents[storage_id(twin := self._twin(tensor))]
            self._twins[storage_id(tensor)] = torch.empty_like(twin)
            self._hold(self._twins[storage_id(tensor)], held)
        tensor.detach().copy_(value.detach())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        if func in REWRITES and func not in self._rewriting:
            self._rewriting.add(func)
            with self:
                result = REWRITES[func](*args, **kwargs)
            self._rewriting.remove(func)
            if result is not NotImplemented:
                return result
        if self._rewriting and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # autograd, which would take it apart, does not see a rewrite's calls
                return torch_private.call_composite(func, *args, **kwargs)
        if func in _CHECKS:
            with self:
                return call_on_host(func, *args, **kwargs)
        self.current = func
        if func is aten.lift_fresh.default:
            result = self._literal(args[0])
        elif func is aten.copy_.default:
            self.assign(*args[:2])
            result = args[0]
        elif functional := functional_form(func):
            values = self._record(functional, (), by_name(func, args, kwargs))
            for target, value in zip(tree_leaves(args[0]), tree_leaves(values), strict=True):
                self.assign(target, value)
            result = args[0] if torch_private.schema_of(func).returns else None
        else:
            result = self._record(func, args, kwargs)
        self.current = None
        return result

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs))
        named = by_name(func, args, kwargs)
        operands = {name: self._operand(value) for name, value in named.items()}
        with self._fakes, self._symbols.shape_rules():
            result = func(*args, **kwargs)
        if isinstance(result, SYMBOLIC) and func is aten._local_scalar_dense.default:
            self._bind_item(result, operands["self"])
        if torch.Tag.inplace_view in func.tags and storage_id(args[0]) in self._contents:
            return result
        written = written_arguments(func, named)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not written and all(self._is_view(tensor) for tensor in tensors):
            return result
        if func.is_view:
            self._reinterpreted.add(storage_id(args[0]))
        if written and any(returned.alias_info for returned in torch_private.schema_of(func).returns):
            returned = []  # they are the written arguments
        else:
            result = tree_map_only(Tensor, self._own_storage, result)
            returned = tree_leaves(result)
        with self._fakes:
            copies = [torch.empty_like(named[name]) for name in written]
        measures: list[tuple[int, int, Buffer]] = []
        results = tuple(self._fill(index, fake, measures) for index, fake in enumerate(returned + copies))
        op = self._add(func, operands, results)
        op.written, op.measures, op.rng_id = written, tuple(measures), draw_number(func, named)
        for name, copy in zip(written, copies, strict=True):
            self.assign(named[name], copy)
        if func.is_view:
            self._reinterpreted.add(storage_id(result))
        return result

    def _add(self, target: Any, args: dict[str, Any], results: tuple[Buffer | None, ...]) -> Op:
        self.ops.append(op := Op(target, args, results, self._locate()))
        self._announce(op)
        return op

    def _hold(self, fake: Tensor, buffer: Buffer) -> None:
        self._contents[storage_id(fake)] = buffer
        self._alive.append(fake)

    def _is_ours(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fakes

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            raise UserError("It uses a sparse tensor, and only dense ones are compiled. Call `.to_dense()`.")
        self.adopt(tensor, GraphInput(InputKind.CONSTANT, len(self.constants)))
        twin = self._twins[storage_id(tensor)]
        if twin.dtype != tensor.dtype:
            raise UserError("It reads one stored tensor as two types. Keep a copy of each type.")
        return twin

    def _fake(self, tensor: Tensor) -> Tensor:
        if self._is_ours(tensor):
            return tensor
        twin = self._twin(tensor)
        with self._fakes:
            return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _literal(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor(...)` gives. Fake tensors keep a small one's value, so `.item()` works."""
        with self._fakes:
            fake = aten.lift_fresh.default(tensor)
        self._hold(fake, self.view(tensor).buffer)
        return fake

    def _is_view(self, fake: Tensor) -> bool:
        buffer = self._contents.get(storage_id(fake))
        return buffer is not None and buffer.dtype == fake.dtype

    def _own_storage(self, fake: Tensor) -> Tensor:
        if fake.layout is not torch.strided:
            raise UserError("It makes a sparse tensor, and only dense ones are compiled. Use a dense one.")
        if storage_id(fake) not in self._contents and (
            any(depends_on_values(length) for length in fake.shape)
            or fake.untyped_storage().nbytes() == fake.numel() * fake.itemsize
        ):
            return fake
        with self._fakes:
            return torch.empty_like(fake)

    def _fill(self, index: int, fake: Any, measures: list[tuple[int, int, Buffer]]) -> Buffer | None:
        if not isinstance(fake, Tensor):
            return None
        for axis, length in enumerate(fake.shape):
            symbol = length.node.expr if isinstance(length, SYMBOLIC) and not is_backed(length) else None
            if symbol is not None and symbol.is_Symbol and symbol not in self._scalars:
                self._scalars[symbol] = Buffer((), (), torch.int64)
                measures.append((index, axis, self._scalars[symbol]))
        shape, strides = (tuple(self._operand(numbers)) for numbers in (fake.shape, fake.stride()))
        self._hold(fake, buffer := Buffer(shape, strides, fake.dtype))
        return buffer

    def _bind_item(self, number: Any, tensor: View) -> None:
        for symbol in number.node.expr.free_symbols - self._scalars.keys():
            self._scalars[symbol] = Buffer((), (), tensor.dtype)
            self._add(
                aten.clone.default,
                {"self": View(tensor.buffer, (), (), tensor.offset)},
                (self._scalars[symbol],),
            )

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        if isinstance(value, list | tuple):
            return list(map(self._operand, value))
        return self._number(value) if isinstance(value, SYMBOLIC) else value

    def _number(self, number: Any) -> Any:
        expression = number.node.expr
        symbols = sorted(expression.free_symbols, key=str)
        if not symbols:
            return number.node.pytype(expression)
        if is_backed(number):  # a float is fixed by a guard, since sympy would round it in another way
            is_int = isinstance(number, torch.SymInt)
            return Size(number.node.hint, expression) if is_int else number.node.pytype(number)
        slots = {s: type(s)(f"{{{index}}}", **s.assumptions0) for index, s in enumerate(symbols)}
        template = torch_private.sympy_to_python(expression.xreplace(slots))
        return Symbolic(template, tuple(self._scalars[symbol] for symbol in symbols))

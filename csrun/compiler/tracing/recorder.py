"""Records the calls that reach torch's dispatcher as ops of the IR.

The recorder sits below autograd, so it sees the model's real backward pass, including custom autograd
functions, hooks, `no_grad` and activation checkpointing.

It tracks storages, not tensors. Each fake storage maps to the IR buffer that it currently holds, so views and
in-place ops need no rules of their own:

    y = x.relu()    # records `relu`; y's storage holds its result, buffer 1
    z = y.t()       # records nothing; z is a view of the same storage
    y.mul_(2)       # records `mul`; the storage now holds buffer 2, for both y and z
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor

from csrun.compiler.ir.buffers import Buffer, Symbolic, View, contiguous_strides
from csrun.compiler.ir.graph import GraphInput, InputKind, Op, overwrite_args
from csrun.compiler.tracing.decompositions import DECOMPOSITIONS
from csrun.compiler.tracing.origins import OriginTracker
from csrun.compiler.tracing.schemas import functional_form, named_arguments, new_rng_id, written_arguments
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
# These checks have no result, so as ops they would be pruned. They are recorded as host calls, which the
# coordinator runs before it saves a checkpoint.
_CHECKS = (aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default)


def _is_partial(view: View) -> bool:
    """Whether the view shows only a part of its buffer. An empty buffer that `out=` resized has no parts."""
    return view.buffer.size > 0 and not view.covers_buffer


def _can_replace(new: View, old: View) -> bool:
    """Whether the buffer of `new` can stand for that of `old` without a copy."""
    return new.dtype == old.dtype and new.covers_buffer and new.has_strides(old.strides)


class Recorder(TorchDispatchMode):
    """A dispatch mode that runs each operator on fake tensors, and appends it to `ops`.

    Real tensors, such as the model's weights, are replaced by fake ones as they reach an operator.
    """

    def __init__(self, origins: OriginTracker, symbols: Symbols) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.sources: dict[Buffer, GraphInput] = {}
        self.constants: dict[Buffer, Tensor] = {}
        self.current_op: Any = None  # the operator that is being recorded, for error messages
        self._origins, self._symbols = origins, symbols
        self._fake_mode = FakeTensorMode(shape_env=symbols.shape_env)
        self._twins: dict[int, Tensor] = {}  # a 1-D fake tensor for each real storage
        self._originals: dict[int, Tensor] = {}  # the real tensor of each twin's storage
        self._contents: dict[int, Buffer] = {}  # the buffer that each fake storage currently holds
        self._scalars: dict[Any, Buffer] = {}  # the buffer that holds each data-dependent symbol's value
        self._reinterpreted: set[int] = set()  # storages that are viewed as more than one dtype
        self._decomposing: set[Any] = set()  # operators whose decompositions are running
        self._keep_alive: list[Tensor] = []  # the id of a freed storage could be reused

    def new_input(self, shape: list[Any], dtype: torch.dtype, source: GraphInput) -> Tensor:
        """Add an input to the graph, and return a contiguous fake tensor for it."""
        strides = contiguous_strides(shape)
        with self._fake_mode:
            fake = torch.empty_strided(shape, strides, dtype=dtype)
        buffer = Buffer(self._dims(shape), self._dims(strides), dtype)
        self.sources[buffer] = source
        self._set_contents(fake, buffer)
        return fake

    def add_real_input(self, tensor: Tensor, source: GraphInput) -> None:
        """Make a real tensor's storage an input of the graph, unless it already is one."""
        if storage_id(tensor) not in self._twins:
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._twins[storage_id(tensor)] = twin = self.new_input([size], tensor.dtype, source)
            self._originals[storage_id(twin)] = tensor
            if source.kind is InputKind.CONSTANT:
                self.constants[self._contents[storage_id(twin)]] = tensor

    def real_tensor_behind(self, fake: Tensor) -> Tensor | None:
        """Return the real tensor whose memory this one would share in plain PyTorch."""
        return self._originals.get(storage_id(fake))

    def view(self, tensor: Tensor) -> View:
        """Return the IR view of what the tensor currently holds."""
        owner = tensor if self.is_fake(tensor) else self._twin(tensor)
        shape, strides = self._dims(tensor.shape), self._dims(tensor.stride())
        return View(self._contents[storage_id(owner)], shape, strides, self._to_ir(tensor.storage_offset()))

    def assign(self, target: Tensor, value: Tensor) -> None:
        """Record `target.copy_(value)`. Buffers never change, so the target's storage gets a new one."""
        target, value = self._to_fake(target), self._to_fake(value)
        if storage_id(target) in self._reinterpreted:
            raise UserError(
                "It changes in place a tensor that is also viewed as another type. Clone it first."
            )
        if (literal := getattr(target, "constant", None)) is not None:  # its known value is now out of date
            self._fake_mode.fake_tensor_converter.invalidate_constant_aliases(literal)
        with self._fake_mode:
            new = self.view(value.expand(target.shape))
        old = self.view(target)
        for axis, stride in enumerate(
            old.strides
        ):  # an expanded axis has one element, which gets the last value
            if stride == 0 and old.is_static and old.shape[axis] > 1:
                old, new = old.narrowed(axis, 0, 1), new.narrowed(axis, old.shape[axis] - 1, 1)
        if self._symbols.guard_on(_is_partial, old):
            result = Buffer(old.buffer.shape, old.buffer.strides, old.dtype)
            self._add(basic.overwrite, overwrite_args(old.buffer.whole, new, old), (result,))
        elif self._symbols.guard_on(_can_replace, new, old):
            result = new.buffer
        else:
            result = Buffer(old.shape, old.strides, old.dtype)
            self._add(aten._to_copy.default, {"self": new, "dtype": old.dtype}, (result,))
        self._set_contents(target, result)

    def set_data(self, tensor: Tensor, value: Tensor) -> None:
        """Record `tensor.data = value`. As in torch, earlier views of a weight keep the old values."""
        if not self.is_fake(tensor):
            twin = self._twin(tensor)
            held = self._contents[storage_id(twin)]
            self._twins[storage_id(tensor)] = torch.empty_like(twin)
            self._set_contents(self._twins[storage_id(tensor)], held)
        tensor.detach().copy_(value.detach())

    def scalars_of(self, expression: Any) -> dict[Any, Buffer]:
        """Return the buffer that holds each symbol of a data-dependent expression."""
        if not expression.free_symbols <= self._scalars.keys():
            raise UserError("Python reads a value that depends on both the data and a size that varies.")
        return {symbol: self._scalars[symbol] for symbol in sorted(expression.free_symbols, key=str)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        if func in DECOMPOSITIONS and func not in self._decomposing:
            self._decomposing.add(func)
            with self:
                result = DECOMPOSITIONS[func](*args, **kwargs)
            self._decomposing.remove(func)
            if result is not NotImplemented:
                return result
        if self._decomposing and func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            # Autograd normally expands composite operators, but a decomposition's calls bypass autograd.
            with self:
                return torch_private.call_composite(func, *args, **kwargs)
        if func in _CHECKS:
            with self:
                return call_on_host(func, *args, **kwargs)
        self.current_op = func
        if func is aten.lift_fresh.default:
            result = self._literal(args[0])
        elif func is aten.copy_.default:
            self.assign(*args[:2])
            result = args[0]
        elif functional := functional_form(func):
            values = self._record(functional, (), named_arguments(func, args, kwargs))
            for target, value in zip(tree_leaves(args[0]), tree_leaves(values), strict=True):
                self.assign(target, value)
            result = args[0] if torch_private.schema_of(func).returns else None
        else:
            result = self._record(func, args, kwargs)
        self.current_op = None
        return result

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator on fake tensors, and add an op for it unless it only returns views."""
        args, kwargs = tree_map_only(Tensor, self._to_fake, (args, kwargs))
        named = named_arguments(func, args, kwargs)
        operands = {name: self._to_ir(value) for name, value in named.items()}
        with self._fake_mode, self._symbols.shape_rules():
            result = func(*args, **kwargs)
        if isinstance(result, SYMBOLIC) and func is aten._local_scalar_dense.default:
            self._record_item(result, operands["self"])
        if torch.Tag.inplace_view in func.tags and storage_id(args[0]) in self._contents:
            return result
        written = written_arguments(func, named)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not written and all(self._is_view(tensor) for tensor in tensors):
            return result
        if func.is_view:  # a view with another dtype, which is recorded as a copy
            self._reinterpreted.add(storage_id(args[0]))
        if written and any(returned.alias_info for returned in torch_private.schema_of(func).returns):
            returned = []  # the operator only returns the arguments that it wrote to
        else:
            result = tree_map_only(Tensor, self._own_storage, result)
            returned = tree_leaves(result)
        with self._fake_mode:
            copies = [torch.empty_like(named[name]) for name in written]
        measures: list[tuple[int, int, Buffer]] = []
        results = tuple(self._new_result(i, fake, measures) for i, fake in enumerate(returned + copies))
        op = self._add(func, operands, results)
        op.written, op.measures, op.rng_id = written, tuple(measures), new_rng_id(func, named)
        for name, copy in zip(written, copies, strict=True):
            self.assign(named[name], copy)
        if func.is_view:
            self._reinterpreted.add(storage_id(result))
        return result

    def _add(self, target: Any, args: dict[str, Any], results: tuple[Buffer | None, ...]) -> Op:
        op = self._origins.new_op(target, args, results)
        self.ops.append(op)
        return op

    def _set_contents(self, fake: Tensor, buffer: Buffer) -> None:
        self._contents[storage_id(fake)] = buffer
        self._keep_alive.append(fake)

    def is_fake(self, tensor: Any) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fake_mode

    def _twin(self, tensor: Tensor) -> Tensor:
        """Return the fake tensor for a real tensor's storage. An unknown storage becomes a constant."""
        if tensor.layout is not torch.strided:
            raise UserError("It uses a sparse tensor, and only dense ones are compiled. Call `.to_dense()`.")
        self.add_real_input(tensor, GraphInput(InputKind.CONSTANT, len(self.constants)))
        twin = self._twins[storage_id(tensor)]
        if twin.dtype != tensor.dtype:
            raise UserError("It reads one stored tensor as two types. Keep a copy of each type.")
        return twin

    def _to_fake(self, tensor: Tensor) -> Tensor:
        if self.is_fake(tensor):
            return tensor
        twin = self._twin(tensor)
        with self._fake_mode:
            return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _literal(self, tensor: Tensor) -> Tensor:
        """Record `torch.tensor(...)`. A fake tensor remembers a small literal's value, so `.item()` works."""
        with self._fake_mode:
            fake = aten.lift_fresh.default(tensor)
        self._set_contents(fake, self.view(tensor).buffer)
        return fake

    def _is_view(self, fake: Tensor) -> bool:
        buffer = self._contents.get(storage_id(fake))
        return buffer is not None and buffer.dtype == fake.dtype

    def _own_storage(self, fake: Tensor) -> Tensor:
        """Make sure that a result has a new storage without gaps, as every buffer must."""
        if fake.layout is not torch.strided:
            raise UserError("It makes a sparse tensor, and only dense ones are compiled. Use a dense one.")
        if storage_id(fake) not in self._contents and (
            any(depends_on_values(length) for length in fake.shape)
            or fake.untyped_storage().nbytes() == fake.numel() * fake.itemsize
        ):
            return fake
        with self._fake_mode:
            return torch.empty_like(fake)

    def _new_result(self, index: int, fake: Any, measures: list[tuple[int, int, Buffer]]) -> Buffer | None:
        """Make the buffer for an op's result. Add any new data-dependent length of it to `measures`."""
        if not isinstance(fake, Tensor):
            return None
        lengths: Sequence[Any] = fake.shape
        for axis, length in enumerate(lengths):
            symbol = length.node.expr if depends_on_values(length) else None
            if symbol is not None and symbol.is_Symbol and symbol not in self._scalars:
                self._scalars[symbol] = Buffer((), (), torch.int64)
                measures.append((index, axis, self._scalars[symbol]))
        buffer = Buffer(self._dims(fake.shape), self._dims(fake.stride()), fake.dtype)
        self._set_contents(fake, buffer)
        return buffer

    def _record_item(self, number: Any, tensor: View) -> None:
        """Record `number = tensor.item()`, by copying the value into the scalar of the number's symbol."""
        for symbol in number.node.expr.free_symbols - self._scalars.keys():
            self._scalars[symbol] = Buffer((), (), tensor.dtype)
            element = View(tensor.buffer, (), (), tensor.offset)
            self._add(aten.clone.default, {"self": element}, (self._scalars[symbol],))

    def _to_ir(self, value: Any) -> Any:
        """Convert an operator's argument to its form in the IR."""
        if isinstance(value, Tensor):
            return self.view(value)
        if isinstance(value, list | tuple):
            return list(map(self._to_ir, value))
        return self._number(value) if isinstance(value, SYMBOLIC) else value

    def _dims(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self._to_ir, numbers))

    def _number(self, number: Any) -> Any:
        """Convert a symbolic number to a plain number, a `Size`, or a `Symbolic` if it depends on data."""
        expression = number.node.expr
        symbols = sorted(expression.free_symbols, key=str)
        if not symbols:
            return number.node.pytype(expression)
        if is_backed(number):
            if isinstance(number, torch.SymInt):
                return Size(number.node.hint, expression)
            # This fixes the value with a guard. Sympy would round a float differently from Python.
            return number.node.pytype(number)
        slots = {s: type(s)(f"{{{index}}}", **s.assumptions0) for index, s in enumerate(symbols)}
        template = torch_private.sympy_to_python(expression.xreplace(slots))
        return Symbolic(template, tuple(self._scalars[symbol] for symbol in symbols))

"""Traces a model on one shape of batch, and returns the graph that computes its loss and gradients."""

import itertools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, GraphInput, InputKind, Op, Phase
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.assumptions import (
    Assumptions,
    closure_state,
    python_inputs,
    recording_attribute_reads,
)
from csrun.compiler.tracing.function_overrides import (
    FunctionOverrides,
    cumulative_batch_norm,
    fused_attention,
    traceable_cond,
)
from csrun.compiler.tracing.guards import GuardRecorder, Guards
from csrun.compiler.tracing.origins import OriginTracker, call_model_code, find_source_line
from csrun.compiler.tracing.python_state import Snapshot
from csrun.compiler.tracing.recorder import Recorder
from csrun.compiler.tracing.side_effects import (
    carried_state_error,
    changed_state_error,
    first_difference,
    only_stores_tensors,
    place_of,
    work_on_inputs,
)
from csrun.compiler.tracing.symbols import SYMBOLIC, Symbols, depends_on_values
from csrun.data.batch_layout import Layout, TensorSpec, Unreadable, put_together
from csrun.errors import CannotCompile, UserError
from csrun.model_api.fixed_noise import FixedNoise
from csrun.model_api.host_calls import HostCall, HostCalls, divert_host_calls
from csrun.model_api.model_state import named_state, set_mode
from csrun.runtime.ops.basic import storage
from csrun.system import torch_private
from csrun.system.torch_private import fake_tensor, storage_id, tree_leaves, tree_map_only

TRACE_SEED = 0x5EED_C5


@dataclass(frozen=True)
class Trace:
    """The result of tracing a model."""

    graph: Graph  # its outputs are the loss, the tensors of the host calls, and the values of the guards
    constants: dict[int, Tensor]  # tensors that the model reads, other than its parameters and buffers
    host_calls: HostCalls  # metrics and step closures
    assumptions: Assumptions


def trace(
    model: nn.Module,
    layout: Layout,
    request: CompileRequest,
    symbols: Symbols | None = None,
    example: Sequence[Tensor] | None = None,
    *,
    twice: bool = False,
) -> Trace:
    """Trace `model` on a batch of this layout. The model and all RNGs are left unchanged.

    Args:
        symbols: The dimensions of the batch that get symbolic sizes. By default all sizes are concrete.
        example: The tensors of a batch. With them, the model may branch on values, which adds guards.
        twice: Compare with a second run even if the first changes nothing visible. This reveals state that a
            `Snapshot` cannot reach, such as a clock.

    Raises:
        CannotCompile: If the model does something that a compiled program cannot repeat for every batch.
    """
    symbols = symbols or Symbols(layout)
    run_model = partial(_TracedRun, model, layout, request, symbols, example)
    is_trusted = request.settings.assume_static
    before = Snapshot.with_global_generators(model)
    if before.iterators and not is_trusted:  # refuse now, because a step of an iterator cannot be undone
        raise CannotCompile(
            f"The model keeps the iterator `{before.iterators[0]}`, and a compiled model's Python runs only "
            "once. If forward does not use it, set runconfig.assume_static."
        )
    try:
        set_mode(model, request.training)
        run = run_model()
        if not is_trusted and (run.changes or twice):
            before.clear_memoised_functions(model)
            _check_second_run(run, run_model)
    finally:
        before.restore()
        before.clear_memoised_functions(model)
    if any(isinstance(tensor, fake_tensor.FakeTensor) for tensor in run.constants.values()):
        raise CannotCompile(
            "The model reads a tensor that it put into a cache outside its modules when it was compiled "
            "for another batch. Keep that tensor in an attribute or a buffer."
        )
    assumptions = _assumptions(model, run, is_trusted)
    if assumptions.closures_reach_model and run.stored_tensors:
        raise CannotCompile(
            f"A step closure may read `{next(iter(run.stored_tensors.values()))}`, which a compiled model "
            "does not store. Pass that tensor to the closure as an argument instead."
        )
    return Trace(run.graph, run.constants, run.host_calls, assumptions)


def _assumptions(model: nn.Module, run: "_TracedRun", is_trusted: bool) -> Assumptions:
    graph, calls = run.graph, run.host_calls
    names = {b: str(graph.sources[b].key) for b in graph.inputs_of(InputKind.PARAMETER, InputKind.BUFFER)}
    used = [*(buffer for op in run.all_ops for buffer in op.inputs), *graph.results()]
    reaches = bool(calls) and closure_state(calls).overlaps(python_inputs(model, run.attributes_read, calls))
    return Assumptions(
        run.guards,
        run.attributes_read,
        state_read=frozenset(names[buffer] for buffer in used if buffer in names),
        state_written=frozenset(names[buffer] for buffer in graph.writes),
        closures_reach_model=reaches and not is_trusted,
    )


def _check_second_run(first: "_TracedRun", run_model: Callable[..., "_TracedRun"]) -> None:
    """Check that the side effects of the first run do not change what the model does for the next batch."""
    second = run_model(backward=bool(first.changes))
    for tensor in second.constants.values():
        if name := first.stored_tensors.get(storage_id(tensor)):
            raise carried_state_error(name, second.first_read_of(tensor))
    lasting = [change for change in second.changes if not only_stores_tensors(change.old, change.new)]
    if lasting := lasting or [change for change in first.changes if change.is_random_draw]:
        second.before.restore()
        raise changed_state_error(lasting[0], place_of(lasting[0], run_model))
    if first.changes:
        differing = first_difference(work_on_inputs(first.graph), work_on_inputs(second.graph))
    elif any(isinstance(tensor, fake_tensor.FakeTensor) for tensor in second.constants.values()):
        differing = None  # it reads a library's cache
    else:
        differing = first_difference(first.forward_ops, second.forward_ops) or _reader_of_other_values(
            first, second
        )
    if differing:
        raise CannotCompile(
            f"The model's work at {differing.origin.place} is not the same from one batch to the next, and a "
            "compiled model's Python runs only once. Keep what changes in a buffer, or put it in the batch."
        )


def _reader_of_other_values(first: "_TracedRun", second: "_TracedRun") -> Op | None:
    """Return an op that reads a constant whose values differ between the runs."""
    for buffer, source in second.graph.sources.items():
        if source.kind is InputKind.CONSTANT and source.key in first.constants.keys() & second.constants:
            one, other = (
                storage(run.constants[int(source.key)]).view(torch.uint8) for run in (first, second)
            )
            if not torch.equal(one, other):
                return next(op for op in second.all_ops if buffer in op.inputs)
    return None


class _TracedRun:
    """One forward and backward pass of the model under the recorder."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        request: CompileRequest,
        symbols: Symbols,
        example: Sequence[Tensor] | None,
        backward: bool = True,
    ) -> None:
        self.stored_tensors: dict[int, str] = {}  # by storage id, the attributes that it left tensors in
        self._model, self._origins, self._backward = model, OriginTracker(model), backward
        self._recorder = recorder = Recorder(self._origins, symbols)
        self.all_ops = recorder.ops  # including those that no result needs
        self._calls: list[HostCall] = []
        self._state = named_state(model)
        for name, tensor in self._state.items():
            kind = InputKind.PARAMETER if isinstance(tensor, nn.Parameter) else InputKind.BUFFER
            recorder.add_real_input(tensor, GraphInput(kind, name))
        initial = {name: recorder.view(tensor) for name, tensor in self._state.items()}
        self.guards = Guards(recorder.sources, recorder.constants, self._state)
        symbols.shape_env.decide = partial(self._decide, GuardRecorder(self.guards, example))
        tensor_numbers = itertools.count()
        overlapping: dict[Tensor, Buffer] = {}

        def make_tensor(spec: TensorSpec) -> Tensor:
            number = next(tensor_numbers)
            tensor = recorder.new_input(
                symbols.shape(number), spec.dtype, GraphInput(InputKind.BATCH, number)
            )
            if spec.overlaps:
                overlapping[tensor] = recorder.view(tensor).buffer
            return tensor

        self.before = before = Snapshot.with_global_generators(model)
        with (
            self._explaining_errors(),
            torch.set_grad_enabled(request.training),
            _export_settings(),
            symbols.posing_as_numbers(),
            recording_attribute_reads() as self.attributes_read,
            torch_private.intercepting_checks(self._record_check),
        ):
            batch = put_together(layout, make_tensor)
            loss, gradients = call_model_code(self._forward_and_backward, batch, request)
        if any(recorder.view(tensor).buffer is not buffer for tensor, buffer in overlapping.items()):
            raise CannotCompile(
                "The model changes a tensor of the batch in place, and another tensor of the batch shares "
                "its memory. Clone one of them in the data loader."
            )
        self._record_reassigned_buffers(before)
        leaves = tree_leaves([(call.args, call.kwargs) for call in self._calls])
        final = {initial[name].buffer: recorder.view(tensor).buffer for name, tensor in self._state.items()}
        outputs = [recorder.view(tensor) for tensor in (loss, *leaves) if isinstance(tensor, Tensor)]
        self.graph = graph = Graph(
            recorder.ops,
            recorder.sources,
            outputs=[*outputs, *self.guards.outputs],
            parameters={name: initial[name] for name, _ in model.named_parameters()},
            gradients={name: recorder.view(gradient) for name, gradient in gradients.items()},
            writes={old: new for old, new in final.items() if new is not old},
        ).pruned()
        read = {buffer for op in graph.ops for buffer in op.inputs} | set(graph.results())
        constants = {buffer: tensor for buffer, tensor in recorder.constants.items() if buffer in read}
        self.changes = list(before.changes())
        self._find_stored_tensors(constants)
        self.constants = {int(graph.sources[buffer].key): tensor for buffer, tensor in constants.items()}
        self.host_calls = HostCalls(self._calls)

    def _forward_and_backward(self, batch: Any, request: CompileRequest) -> tuple[Tensor, dict[str, Tensor]]:
        with (
            self._recorder,
            FixedNoise() if request.settings.fixed_noise else fused_attention(),
            FunctionOverrides(self._recorder.set_data),
            self._origins.tracking_layers(),
            divert_host_calls(self._record_host_call),
        ):
            with torch.autocast("cpu", request.autocast, enabled=request.autocast is not None):
                loss = self._model(batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                raise UserError(f"It must return the loss as a tensor of one number, but gave {got}.")
            loss = loss.reshape(())
            self.forward_ops = list(self.all_ops)
            if not (request.training and self._backward):
                return loss, {}
            if not loss.requires_grad:
                raise UserError("The loss depends on no trainable parameter, so there is nothing to train.")
            trained = {
                name: weight for name, weight in self._model.named_parameters() if weight.requires_grad
            }
            self._origins.phase = Phase.BACKWARD
            return loss, _backward(loss, trained)

    def first_read_of(self, constant: Tensor) -> str:
        buffers = {
            b for b, tensor in self._recorder.constants.items() if storage_id(tensor) == storage_id(constant)
        }
        readers = (op for op in self.all_ops if not buffers.isdisjoint(op.inputs))
        return next((op.origin.place for op in readers), "the model's forward")

    def _decide(self, guards: GuardRecorder, expression: Any) -> Any:
        """Answer Python's read of an expression that depends on tensor values."""
        place = find_source_line(traceback.walk_stack(sys._getframe()))
        with torch_private.running_real_ops():
            return guards.decide(expression, self._recorder.scalars_of(expression), self.all_ops, place)

    def _record_check(self, check: Callable[..., None], kind: type, condition: Any, message: Any) -> None:
        """Repeat the model's `torch._check` after every batch. While tracing, torch assumes that it holds."""
        if depends_on_values(condition) and not self._recorder.current_op:
            place = find_source_line(traceback.walk_stack(sys._getframe()))
            text = f"The check at {place} failed."
            with suppress(Exception):  # the message may format values that are not known yet
                text += f" {message()}"
            self._record_host_call(HostCall(_check, (check, kind, text, torch.full((), condition)), {}))

    def _record_host_call(self, call: HostCall) -> None:
        """Keep a metric update or step closure for later, with its arguments' values as they are now."""

        def freeze(value: Any) -> Tensor:
            return value.clone() if isinstance(value, Tensor) else torch.full((), value)

        tree_map_only(Unreadable, bool, (call.args, call.kwargs))  # any use of an Unreadable raises
        args, kwargs = tree_map_only((Tensor, *SYMBOLIC), freeze, (call.args, call.kwargs))
        self._calls.append(HostCall(call.function, args, kwargs))

    def _record_reassigned_buffers(self, before: Snapshot) -> None:
        """Record `self.mean = new` on a registered buffer as if it were `self.mean.copy_(new)`."""
        rebound = [change for change in before.changes() if self._state.get(change.name, ...) is change.old]
        with self._recorder, torch.no_grad():
            values = [change.new.clone() for change in rebound]  # in case two buffers were swapped
        for (name, old, *_), new in zip(rebound, values, strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise CannotCompile(
                    f"The model's forward changes the shape or type of `{name}`. Keep both fixed."
                )
            self._recorder.assign(old, new)
            path, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(path), attribute, old)

    def _find_stored_tensors(self, constants: dict[Buffer, Tensor]) -> None:
        """Fill `stored_tensors`. Raise if the model changed a constant that it reads."""
        graph = self.graph
        read = {storage_id(tensor) for tensor in constants.values()}
        varying = graph.from_data() | graph.from_weights() | graph.downstream_of(graph.writes)
        computed = {buffer for op in graph.ops for buffer in op.outputs}
        for name, old, new, _ in self.changes:
            if isinstance(old, Tensor) and storage_id(old) in read:
                raise carried_state_error(name, self.first_read_of(old))
            for tensor in filter(self._recorder.is_fake, tree_leaves(new)):
                buffer = self._recorder.view(tensor).buffer
                # Any other tensor is a cache, which has the same value for every batch.
                if buffer in varying or buffer not in computed:
                    self.stored_tensors[storage_id(tensor)] = name
        for buffer, constant in constants.items():
            if (changed := self._recorder.view(constant).buffer) is not buffer:
                place = next(op.origin.place for op in self._recorder.ops if changed in op.outputs)
                raise carried_state_error(self.before.name_of(constant) or "that it changes", place)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn any error into a CannotCompile that names the op and the model's line."""
        try:
            yield
        except Exception as error:
            place = find_source_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            op = f" in the op {self._recorder.current_op}" if self._recorder.current_op else ""
            raise CannotCompile(f"Cannot compile the model{op} at {place}. {_explain(error)}") from error


def _check(check: Callable[..., None], kind: type, text: str, condition: Tensor) -> None:
    check(kind, bool(condition), lambda: text)


def _backward(loss: Tensor, trained: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """Run the backward pass and return each parameter's gradient, without writing to `.grad`.

    Hooks capture the gradients, because `torch.autograd.grad` does not support reentrant checkpointing.
    """
    found: dict[str, Tensor] = {}
    nodes = {name: torch.autograd.graph.get_gradient_edge(tensor).node for name, tensor in trained.items()}
    with ExitStack() as stack:
        for name, node in nodes.items():
            if torch_private.has_post_accumulate_grad_hooks(trained[name]):
                raise UserError(f"`{name}` has a post-accumulate hook. Use `register_hook` instead.")

            def capture(grads: tuple[Tensor, ...], name: str = name) -> tuple[None]:
                if grads[0] is not None:
                    found[name] = found[name] + grads[0] if name in found else grads[0]
                return (None,)

            stack.enter_context(node.register_prehook(capture))
        loss.backward(torch.ones((), dtype=loss.dtype))
    return {name: found[name] for name in trained if name in found}


def _explain(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode | fake_tensor.DataDependentOutputException):
        return (
            "Python reads a tensor's value there, as an `if` on a tensor does, and the values are not known "
            "when compiling. Choose between results with torch.where or torch.cond."
        )
    if isinstance(error, fake_tensor.UnsupportedOperatorException | fake_tensor.DynamicOutputShapeException):
        return "No kernel matches it, because its result's shape is unknown. See torch.library.register_fake."
    return "It raised:\n" + "".join(traceback.format_exception(error)).rstrip()


@contextmanager
def _export_settings() -> Iterator[None]:
    """Make torch and model libraries take the traceable code paths that they take under torch.export."""
    with (
        torch.random.fork_rng(devices=[]),
        torch_private.as_if_exporting(),
        patch.object(torch, "cond", traceable_cond),
        torch_private.without_distribution_checks(),  # they branch on tensor values
        # These log each error before they raise it, and we handle or report it ourselves.
        patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
        patch.object(logging.getLogger(symbolic_shapes.__name__), "disabled", True),
        patch.object(logging.getLogger("torch.fx.experimental.recording"), "disabled", True),
        cumulative_batch_norm(),
        # With oneDNN an LSTM is one opaque op. Without it, it is traced as matmuls and pointwise ops.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
    ):
        torch.default_generator.manual_seed(TRACE_SEED)
        yield
        if torch.initial_seed() != TRACE_SEED:
            raise UserError("It seeds torch's generator. Draw fixed random numbers once, into a buffer.")

"""Traces a model on one shape of batch, and returns the graph that computes its loss and gradients."""

import itertools
import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, GraphInput, InputKind, Phase
from csrun.compiler.ir.listing import listing
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.function_overrides import FunctionOverrides, fused_attention, traceable_cond
from csrun.compiler.tracing.origins import OriginTracker, call_model_code, find_source_line
from csrun.compiler.tracing.recorder import Recorder
from csrun.compiler.tracing.side_effects import Snapshot, clear_memoised_functions
from csrun.compiler.tracing.symbols import SYMBOLIC, Symbols
from csrun.data.batch_layout import Layout, TensorSpec, Unreadable, put_together
from csrun.errors import UserError
from csrun.model_api.fixed_noise import FixedNoise
from csrun.model_api.host_calls import HostCall, HostCalls, divert_host_calls
from csrun.model_api.model_state import named_state
from csrun.system import torch_private
from csrun.system.torch_private import fake_tensor, storage_id, tree_leaves, tree_map_only

log = logging.getLogger(__name__)
TRACE_SEED = 0x5EED_C5


@dataclass(frozen=True)
class Trace:
    """The result of tracing a model."""

    graph: Graph
    constants: dict[int, Tensor]  # tensors that the model reads, other than its parameters and buffers
    host_calls: HostCalls  # metrics and step closures; their tensors are the graph's outputs after the loss


def trace(model: nn.Module, layout: Layout, request: CompileRequest, symbols: Symbols | None = None) -> Trace:
    """Trace `model` on a batch of this layout. The model and all RNGs are left unchanged.

    Args:
        symbols: The dimensions of the batch that get symbolic sizes. By default all sizes are concrete.

    Raises:
        UserError: If the model does something that a compiled program cannot repeat for every batch.
    """
    symbols = symbols or Symbols(layout)
    before = Snapshot(model)
    try:
        model.train(request.training)
        run = _TracedRun(model, layout, request, symbols)
        if run.stored_tensors or run.changed_values:
            _check_second_run(run, _TracedRun(model, layout, request, symbols))
        if any(isinstance(tensor, fake_tensor.FakeTensor) for tensor in run.trace.constants.values()):
            raise UserError(
                "The model reads a tensor that it put into a cache outside its modules when it was compiled "
                "for another batch. Keep that tensor in an attribute or a buffer."
            )
        return run.trace
    finally:
        before.restore()
        clear_memoised_functions(model)


def _check_second_run(first: "_TracedRun", second: "_TracedRun") -> None:
    """Check that the side effects of the first run do not change what the model does for the next batch."""
    for tensor in second.trace.constants.values():
        if name := first.stored_tensors.get(storage_id(tensor)):
            raise _carried_state_error(name)
    if second.changed_values:
        what = ", ".join(second.changed_values)
        if listing(first.trace.graph) != listing(second.trace.graph):
            raise UserError(
                f"The model's work changes from batch to batch with {what}, and a compiled model's Python "
                "runs only once. Keep counters in buffers, and draw random numbers with torch."
            )
        log.warning(f"The model uses {what} in forward, whose Python runs only once in a compiled model.")


def _carried_state_error(name: str) -> UserError:
    return UserError(
        f"The model carries the tensor `{name}` from one batch to the next, where neither the compiler nor "
        "a checkpoint can follow it. Make it a buffer of a fixed shape with `register_buffer`."
    )


class _TracedRun:
    """One forward and backward pass of the model under the recorder. The result is in `trace`."""

    def __init__(self, model: nn.Module, layout: Layout, request: CompileRequest, symbols: Symbols) -> None:
        self.stored_tensors: dict[int, str] = {}  # by storage id, the attributes that it left tensors in
        self.changed_values: list[str] = []  # the Python state that it changed, such as a counter
        self._model, self._origins = model, OriginTracker(model)
        self._recorder = recorder = Recorder(self._origins, symbols)
        self._calls: list[HostCall] = []
        self._state = named_state(model)
        for name, tensor in self._state.items():
            kind = InputKind.PARAMETER if isinstance(tensor, nn.Parameter) else InputKind.BUFFER
            recorder.add_real_input(tensor, GraphInput(kind, name))
        initial = {name: recorder.view(tensor) for name, tensor in self._state.items()}
        tensor_numbers = itertools.count()

        def make_tensor(spec: TensorSpec) -> Tensor:
            number = next(tensor_numbers)
            return recorder.new_input(symbols.shape(number), spec.dtype, GraphInput(InputKind.BATCH, number))

        before = Snapshot(model)
        with (
            self._explaining_errors(),
            torch.set_grad_enabled(request.training),
            _export_settings(),
            symbols.posing_as_numbers(),
        ):
            batch = put_together(layout, make_tensor)
            loss, gradients = call_model_code(self._forward_and_backward, batch, request)
        self._record_reassigned_buffers(before)
        leaves = tree_leaves([(call.args, call.kwargs) for call in self._calls])
        final = {initial[name].buffer: recorder.view(tensor).buffer for name, tensor in self._state.items()}
        graph = Graph(
            recorder.ops,
            recorder.sources,
            outputs=[recorder.view(tensor) for tensor in (loss, *leaves) if isinstance(tensor, Tensor)],
            parameters={name: initial[name] for name, _ in model.named_parameters()},
            gradients={name: recorder.view(gradient) for name, gradient in gradients.items()},
            writes={old: new for old, new in final.items() if new is not old},
        ).pruned()
        read = {buffer for op in graph.ops for buffer in op.inputs} | set(graph.results())
        constants = {buffer: tensor for buffer, tensor in recorder.constants.items() if buffer in read}
        self._find_side_effects(before, graph, constants)

        numbered = {int(graph.sources[buffer].key): tensor for buffer, tensor in constants.items()}
        self.trace = Trace(graph, numbered, HostCalls(self._calls))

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
            if not request.training:
                return loss, {}
            if not loss.requires_grad:
                raise UserError("The loss depends on no trainable parameter, so there is nothing to train.")
            trained = {
                name: weight for name, weight in self._model.named_parameters() if weight.requires_grad
            }
            self._origins.phase = Phase.BACKWARD
            return loss, _backward(loss, trained)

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
        for (name, old, _), new in zip(rebound, values, strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise UserError(
                    f"The model's forward changes the shape or type of `{name}`. Keep both fixed."
                )
            self._recorder.assign(old, new)
            path, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(path), attribute, old)

    def _find_side_effects(self, before: Snapshot, graph: Graph, constants: dict[Buffer, Tensor]) -> None:
        """Fill `stored_tensors` and `changed_values`. Raise if the model changed a constant that it reads."""
        read = {storage_id(tensor) for tensor in constants.values()}
        varying = graph.from_data() | graph.from_weights() | graph.downstream_of(graph.writes)
        computed = {buffer for op in graph.ops for buffer in op.outputs}
        for name, old, new in before.changes():
            if isinstance(old, Tensor) and storage_id(old) in read:
                raise _carried_state_error(name)
            if type(new) in (int, float, bool, *SYMBOLIC):
                self.changed_values.append(f"`{name}`")
            for tensor in (leaf for leaf in tree_leaves(new) if isinstance(leaf, fake_tensor.FakeTensor)):
                buffer = self._recorder.view(tensor).buffer
                # Any other tensor is a cache, which has the same value for every batch.
                if buffer in varying or buffer not in computed:
                    self.stored_tensors[storage_id(tensor)] = name
        for buffer, constant in constants.items():
            if (changed := self._recorder.view(constant).buffer) is not buffer:
                place = next(op.origin.place for op in self._recorder.ops if changed in op.outputs)
                raise _carried_state_error(f"changed at {place}")
        if before.drew_python_random_numbers():
            self.changed_values.append("random numbers from Python or NumPy")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn any error into a UserError that names the op and the model's line."""
        try:
            yield
        except Exception as error:
            place = find_source_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            op = f" in the op {self._recorder.current_op}" if self._recorder.current_op else ""
            raise UserError(f"Cannot compile the model{op} at {place}. {_explain(error)}") from error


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
        # Fake tensors log each error before they raise it, and we report it ourselves.
        patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
        # With oneDNN an LSTM is one opaque op. Without it, it is traced as matmuls and pointwise ops.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
    ):
        torch.default_generator.manual_seed(TRACE_SEED)
        yield
        if torch.initial_seed() != TRACE_SEED:
            raise UserError("It seeds torch's generator. Draw fixed random numbers once, into a buffer.")

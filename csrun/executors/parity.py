"""--check_parity: runs each step on the pipeline and in eager PyTorch from the same weights, and compares."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from csrun.compiler.request import PipelineSettings
from csrun.compiler.tracing.python_state import Snapshot
from csrun.data.batch_source import BatchSource
from csrun.data.plain_batches import are_equal, plain_batches
from csrun.executors.csx import CSXExecutor
from csrun.executors.eager import EagerExecutor
from csrun.executors.interface import Executor, Workload
from csrun.model_api.fixed_noise import FixedNoise
from csrun.model_api.model_state import named_state
from csrun.optim.update_rule import UpdateRule
from csrun.runtime.coordinator import RuntimeContext
from csrun.runtime.weight_store import WeightStore

log = logging.getLogger(__name__)

LOSS_TOLERANCE = 1e-5  # relative, or absolute for a loss below 1
TENSOR_TOLERANCE = 1e-4  # relative to the tensor's norm
NEGLIGIBLE = 1e-5  # a gradient below this fraction of the total gradient norm is only rounding noise
STEP_SIZE = 0.01  # how far a step moves the weights, relative to their norm


class _Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    state: dict[str, Tensor]


def check_parity(
    workload: Workload, settings: PipelineSettings, steps: int, runtime: RuntimeContext | None = None
) -> bool:
    """Print the largest difference of each layer, and return whether all are within the tolerances."""
    per_step = workload.update.batches_per_step if workload.update else 1
    runtime = runtime or RuntimeContext(WeightStore(settings.compile_dir), None)
    read = partial(plain_batches, workload.batches, steps * per_step, stall_seconds=runtime.stall_timeout())
    batches, reseeded = read(workload.seed), read(workload.seed + 1)
    lr = _choose_lr(_with_sgd(workload, batches)) if workload.update else 0.0
    pipeline_workload, eager_workload = _with_sgd(workload, batches, lr), _with_sgd(workload, batches, lr)
    # csrun seeds the global RNGs in its own way. A loader that does not use them must give the same batches.
    if are_equal(batches, reseeded):
        pipeline_workload = replace(pipeline_workload, batches=workload.batches, max_batches=len(batches))
    settings = replace(settings, fixed_noise=True, eager_fallback=False)

    loss_error = 0.0
    errors: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # by layer: gradient, values
    with (
        closing(CSXExecutor(pipeline_workload, settings, runtime)) as pipeline,
        closing(EagerExecutor(eager_workload)) as reference,
    ):
        for step in range(len(batches) // per_step):
            with _restoring(workload.model), FixedNoise():
                expected = _run_step(reference, eager_workload, step)
            actual = _run_step(pipeline, pipeline_workload, step)
            loss_error = _worse(loss_error, abs(actual.loss - expected.loss) / max(abs(expected.loss), 1))
            for name, pair in _differences(actual, expected).items():
                layer = name.rpartition(".")[0] or name
                errors[layer] = list(map(_worse, errors[layer], pair))
    return _report(loss_error, errors)


def _with_sgd(workload: Workload, batches: list, lr: float = 0.0) -> Workload:
    """Return a workload that runs SGD on `batches`.

    A momentum buffer that starts at zero holds the gradient after a step. Adam would magnify rounding errors.
    """
    update = None
    if workload.update:
        weights = [weight for weight in workload.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, lr, momentum=0.5)
        update = replace(workload.update, optimizer=optimizer, learning_rate=lambda _: lr, reports_norms=True)
    source = BatchSource(copy.deepcopy(batches), workload.seed, repeat=False)  # a model may change its batch
    return replace(workload, batches=source, update=update)


def _choose_lr(workload: Workload) -> float:
    """Return the learning rate at which the first step moves the weights by STEP_SIZE."""
    with closing(EagerExecutor(workload)) as probe, _restoring(workload.model), FixedNoise():
        result = next(probe.run(range(1)))
    return STEP_SIZE * (result.parameter_norm or 1.0) / (result.gradient_norm or 1.0)


def _run_step(executor: Executor, workload: Workload, step: int) -> _Outcome:
    (result,) = executor.run(range(step, step + 1))
    state = named_state(workload.model)
    gradients = _pop_gradients(workload.update, state) if workload.update else {}
    return _Outcome(result.loss, gradients, {name: tensor.detach().clone() for name, tensor in state.items()})


def _pop_gradients(update: UpdateRule, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Read the gradients from the momentum buffers, and zero those for the next step."""
    sgd = update.optimizer.state
    buffers = {name: sgd[weight]["momentum_buffer"] for name, weight in state.items() if sgd.get(weight)}
    gradients = {name: buffer.to_dense().clone() for name, buffer in buffers.items()}
    for buffer in buffers.values():
        buffer.zero_()
    return gradients


def _differences(actual: _Outcome, expected: _Outcome) -> dict[str, tuple[float, float]]:
    """Return, for each tensor, the relative errors of its gradient and of its value after the step."""
    total = float(torch.nn.utils.get_total_norm(list(expected.gradients.values())))
    differences = {}
    for name, value in expected.state.items():
        gradient = 0.0
        if name in expected.gradients or name in actual.gradients:
            wanted, got = (outcome.gradients.get(name, torch.zeros(())) for outcome in (expected, actual))
            scale = float(wanted.norm())
            if scale <= NEGLIGIBLE * total:
                scale = NEGLIGIBLE * total / TENSOR_TOLERANCE
            gradient = _distance(wanted, got) / (scale or 1.0)
        size = _distance(value.nan_to_num(0, 0, 0), torch.zeros(()))
        differences[name] = gradient, _distance(value, actual.state[name]) / max(size, STEP_SIZE)
    return differences


def _distance(a: Tensor, b: Tensor) -> float:
    """Return the norm of the difference. Equal infinities, as in a mask, count as no difference."""
    return float(torch.where(a == b, 0, a * 1.0 - b * 1.0).norm())


def _worse(a: float, b: float) -> float:
    return a if math.isnan(a) or a > b else b  # unlike max, this keeps a NaN on either side


@contextmanager
def _restoring(model: torch.nn.Module) -> Iterator[None]:
    """Restore the model afterwards. That includes each tensor's storage, since the stages share it."""
    snapshot = Snapshot.of(model)
    saved = [(tensor, tensor.data, tensor.detach().clone()) for tensor in named_state(model).values()]
    yield
    snapshot.restore()
    for tensor, memory, values in saved:
        tensor.data = memory.copy_(values)


def _report(loss_error: float, errors: dict[str, list[float]]) -> bool:
    width = max(map(len, ["Layer", *errors]))
    lines = [f"{'Layer':<{width}}  Gradient    Values"]
    failed = not loss_error <= LOSS_TOLERANCE
    for layer, (gradient, values) in errors.items():
        lines.append(f"{layer:<{width}}  {gradient:8.1e}  {values:8.1e}")
        if not (gradient <= TENSOR_TOLERANCE and values <= TENSOR_TOLERANCE):
            lines[-1] += "  past the tolerance"
            failed = True
    print("\n".join(lines), flush=True)
    log.info(
        f"Parity {'FAILED' if failed else 'holds'}. The loss differs by {loss_error:.1e} (tolerance "
        f"{LOSS_TOLERANCE:.0e}); the tolerance for a tensor is {TENSOR_TOLERANCE:.0e} of its norm."
    )
    return not failed

"""--check_parity: the pipeline and plain PyTorch take the same steps, each from the same weights."""

import copy
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from csrun.compiler.request import PipelineSettings
from csrun.compiler.tracing.side_effects import Snapshot
from csrun.data.batch_source import BatchSource, Position
from csrun.executors.eager import EagerExecutor
from csrun.executors.interface import Executor, Workload
from csrun.executors.pipeline import PipelineExecutor
from csrun.model_api.fixed_noise import FixedNoise
from csrun.model_api.model_state import named_state
from csrun.optim.update_rule import UpdateRule
from csrun.runtime.coordinator import RuntimeContext

log = logging.getLogger(__name__)

LOSS_TOLERANCE = 1e-5  # of the loss, or of 1 if that is more
TENSOR_TOLERANCE = 1e-4  # of a tensor's own norm
NEGLIGIBLE = 1e-5  # of the norm of all gradients: one below it is zero in theory, and only rounding
STEP_SIZE = 0.01  # of the weights' norm


class _Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    state: dict[str, Tensor]


def check_parity(
    workload: Workload, settings: PipelineSettings, steps: int, systems: RuntimeContext | None = None
) -> bool:
    """Print the largest difference of each layer, and return whether all are within the tolerances."""
    per_step = workload.update.batches_per_step if workload.update else 1
    batches = [
        batch for _, batch in itertools.islice(workload.batches.read(workload.start), steps * per_step)
    ]
    workload = replace(workload, start=Position())
    rate = _rate_that_moves_the_weights(_on(workload, batches)) if workload.update else 0.0
    ours, theirs = _on(workload, batches, rate), _on(workload, batches, rate)

    loss_error = 0.0
    errors: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    with (
        closing(PipelineExecutor(ours, replace(settings, fixed_noise=True), systems)) as pipeline,
        closing(EagerExecutor(theirs)) as reference,
    ):
        for step in range(len(batches) // per_step):
            with _undone(workload.model), FixedNoise():
                expected = _take_step(reference, theirs, step)
            actual = _take_step(pipeline, ours, step)
            loss_error = _worse(loss_error, abs(actual.loss - expected.loss) / max(abs(expected.loss), 1))
            for name, pair in _differences(actual, expected).items():
                layer = name.rpartition(".")[0] or name
                errors[layer] = list(map(_worse, errors[layer], pair))
    return _report(loss_error, errors)


def _on(workload: Workload, batches: list, rate: float = 0.0) -> Workload:
    """SGD, whose momentum buffer is the gradient if it starts at zero. Adam would magnify rounding."""
    update = None
    if workload.update:
        weights = [weight for weight in workload.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, rate, momentum=0.5)
        update = replace(
            workload.update, optimizer=optimizer, learning_rate=lambda _: rate, reports_norms=True
        )
    own = BatchSource(copy.deepcopy(batches), workload.seed, repeat=False)  # a model may change its batch
    return replace(workload, batches=own, update=update)


def _rate_that_moves_the_weights(workload: Workload) -> float:
    with closing(EagerExecutor(workload)) as probe, _undone(workload.model), FixedNoise():
        result = next(probe.run(range(1)))
    return STEP_SIZE * (result.parameter_norm or 1.0) / (result.gradient_norm or 1.0)


def _take_step(executor: Executor, workload: Workload, step: int) -> _Outcome:
    (result,) = executor.run(range(step, step + 1))
    state = named_state(workload.model)
    gradients = _take_gradients(workload.update, state) if workload.update else {}
    return _Outcome(result.loss, gradients, {name: tensor.detach().clone() for name, tensor in state.items()})


def _take_gradients(update: UpdateRule, state: dict[str, Tensor]) -> dict[str, Tensor]:
    kept = update.optimizer.state
    buffers = {name: kept[weight]["momentum_buffer"] for name, weight in state.items() if kept.get(weight)}
    gradients = {name: buffer.to_dense().clone() for name, buffer in buffers.items()}
    for buffer in buffers.values():
        buffer.zero_()
    return gradients


def _differences(actual: _Outcome, expected: _Outcome) -> dict[str, tuple[float, float]]:
    """Of each tensor's gradient and of its value after the step."""
    total = float(torch.nn.utils.get_total_norm(list(expected.gradients.values())))
    differences = {}
    for name, value in expected.state.items():
        gradient = 0.0
        if name in expected.gradients or name in actual.gradients:
            own, other = (outcome.gradients.get(name, torch.zeros(())) for outcome in (expected, actual))
            scale = float(own.norm())
            if scale <= NEGLIGIBLE * total:
                scale = NEGLIGIBLE * total / TENSOR_TOLERANCE
            gradient = _distance(own, other) / (scale or 1.0)
        size = _distance(value.nan_to_num(0, 0, 0), torch.zeros(()))
        differences[name] = gradient, _distance(value, actual.state[name]) / max(size, STEP_SIZE)
    return differences


def _distance(a: Tensor, b: Tensor) -> float:
    """Equal infinities, as in a mask, are no distance apart."""
    return float(torch.where(a == b, 0, a * 1.0 - b * 1.0).norm())


def _worse(a: float, b: float) -> float:
    return a if a != a or a > b else b  # a NaN is the worst


@contextmanager
def _undone(model: torch.nn.Module) -> Iterator[None]:
    """Put back the values, and also the very memory, which the stages share and a model may swap out."""
    snapshot = Snapshot(model)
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
        past = not (gradient <= TENSOR_TOLERANCE and values <= TENSOR_TOLERANCE)
        lines.append(f"{layer:<{width}}  {gradient:8.1e}  {values:8.1e}{'  past the tolerance' * past}")
        failed |= past
    print("\n".join(lines), flush=True)
    log.info(
        f"Parity {'FAILED' if failed else 'holds'}. The loss differs by {loss_error:.1e} (tolerance "
        f"{LOSS_TOLERANCE:.0e}); the tolerance for a tensor is {TENSOR_TOLERANCE:.0e} of its norm."
    )
    return not failed

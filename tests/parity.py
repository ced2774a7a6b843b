"""Trains a model in the pipeline and in a plain loop that shares no code with csrun, and compares them."""

import copy
from contextlib import closing

import torch

from csrun.compiler.request import PipelineSettings
from csrun.data.batch_source import BatchSource
from csrun.executors.interface import Workload
from csrun.executors.pipeline import PipelineExecutor
from csrun.optim.update_rule import UpdateRule


def sgd(parameters):
    """After one step its momentum buffer is the gradient."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5)


def start_pipeline(model, batches, folder, *, optimizer=None, autocast=None, rule=None, **settings):
    update = optimizer and UpdateRule(optimizer, lambda _: optimizer.defaults["lr"], **(rule or {}))
    workload = Workload(model, BatchSource(batches, 0, repeat=bool(update)), 0, update, autocast)
    return closing(PipelineExecutor(workload, PipelineSettings(folder, **{"codegen": False, **settings})))


def plain_step(model, optimizer, batches, max_gradient_norm=None, max_gradient_value=None, **_):
    optimizer.zero_grad()
    losses = []
    for batch in batches:
        loss = model(copy.deepcopy(batch))
        (loss / len(batches)).backward()
        losses.append(loss.item())
    if max_gradient_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm)
    if max_gradient_value:
        torch.nn.utils.clip_grad_value_(model.parameters(), max_gradient_value)
    optimizer.step()
    return sum(losses) / len(losses)


def assert_same_losses(model, batches, folder, steps, **settings):
    """Here the stages run freely, so that one step overlaps the next."""
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    with start_pipeline(model, batches, folder, optimizer=sgd(model.parameters()), **settings) as pipeline:
        losses = [result.loss for result in pipeline.run(range(steps))]
    expected = [plain_step(reference, optimizer, [batches[step % len(batches)]]) for step in range(steps)]
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)


def assert_close(actual, expected, what, floor=1e-6):
    error = (actual - expected).double().norm() if actual.is_floating_point() else (actual != expected).sum()
    assert error <= 1e-4 * expected.double().norm() + floor, f"{what} is off by {error}"


def assert_parity(
    model, batches, folder, *, steps=3, make_optimizer=sgd, rule=None, reference=None, **settings
):
    """Return the plan. Every loss, gradient, weight and buffer must agree."""
    reference = (reference or copy.deepcopy(model)).train()
    initial = copy.deepcopy(model.state_dict())
    ours, theirs = make_optimizer(model.parameters()), make_optimizer(reference.parameters())
    per_step = (rule or {}).get("batches_per_step", 1)
    with start_pipeline(model, batches, folder, optimizer=ours, rule=rule, **settings) as pipeline:
        for step in range(steps):
            (result,) = pipeline.run(range(step, step + 1))
            taken = [batches[(step * per_step + index) % len(batches)] for index in range(per_step)]
            loss = plain_step(reference, theirs, taken, **(rule or {}))
            assert abs(result.loss - loss) <= 1e-5 * max(1, abs(loss)), (
                f"step {step}: {result.loss} != {loss}"
            )
            for (name, weight), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
                assert ours.state[weight].keys() == theirs.state[twin].keys(), f"the state of {name} differs"
                for key, expected in theirs.state[twin].items():
                    assert_close(ours.state[weight][key], expected, f"{key} of {name} in step {step}")
        plan = pipeline.plan
    for name, expected in reference.state_dict().items():
        actual = model.state_dict()[name]
        if expected.is_floating_point() and expected.isfinite().all():
            rounding = 1e-6 * (1 + expected.norm())
            assert_close(actual - initial[name], expected - initial[name], f"the change of {name}", rounding)
        else:
            assert torch.equal(actual, expected), name
    return plan

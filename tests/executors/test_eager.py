import itertools
from contextlib import closing

import pytest
import torch

from csrun.data.batch_layout import count_samples, take_apart
from csrun.data.batch_source import BatchSource
from csrun.errors import UserError
from csrun.executors.eager import EagerExecutor
from csrun.executors.interface import Workload
from csrun.optim.update_rule import UpdateRule
from tests.trainer import toy


def seeded_model(**settings):
    torch.manual_seed(1)
    return toy.Model({"model": toy.PARAMS["model"] | settings})


def train(model, steps, batch_size=8, autocast=None, rate=0.1, **rule):
    update = UpdateRule(torch.optim.SGD(model.parameters(), momentum=0.9), lambda _: rate, **rule)
    batches = BatchSource(toy.loader({"size": 32, "batch_size": batch_size}), 1, repeat=True)
    with closing(EagerExecutor(Workload(model, batches, 1, update, autocast))) as executor:
        return list(executor.run(range(steps)))


@pytest.mark.parametrize(
    ("rule", "clip"),
    [
        ({}, lambda weights: None),
        ({"max_gradient_norm": 0.1}, lambda weights: torch.nn.utils.clip_grad_norm_(weights, 0.1)),
        ({"max_gradient_value": 0.01}, lambda weights: torch.nn.utils.clip_grad_value_(weights, 0.01)),
    ],
)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_steps_equal_a_plain_script(rule, clip, autocast):
    model, reference = seeded_model(), seeded_model()
    results = train(model, 6, autocast=autocast, reports_norms=True, **rule)

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    batches = itertools.cycle(toy.loader({"size": 32, "batch_size": 8}))
    for result, batch in zip(results, batches, strict=False):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast is not None):
            loss = reference(batch)
        loss.backward()
        gradient_norm = torch.cat([weight.grad.flatten() for weight in reference.parameters()]).norm()
        clip(reference.parameters())
        optimizer.step()
        assert (result.loss, result.samples) == (loss.item(), 8)
        assert result.gradient_norm == pytest.approx(gradient_norm.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_accumulated_batches_give_the_update_of_the_whole():
    whole, parts = seeded_model(), seeded_model()
    expected = train(whole, 3, batch_size=16)
    results = train(parts, 3, batch_size=4, batches_per_step=4)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())
    assert [r.loss for r in results] == pytest.approx([r.loss for r in expected], rel=1e-5)
    assert [r.samples for r in results] == [16] * 3


def test_dropout_masks_differ_between_steps():
    results = train(seeded_model(dropout=0.5), 3, batch_size=32, rate=0.0)
    assert len({result.loss for result in results}) == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss.expand(2), r"returned shape \[2\]"),
        (lambda loss: {"logits": loss}, "returned dict"),
        (lambda loss: loss.detach(), "depends on no trainable weight"),
    ],
)
def test_a_loss_that_cannot_be_trained_on_is_explained(spoil, message):
    model = seeded_model()
    model.register_forward_hook(lambda _module, _inputs, loss: spoil(loss))
    with pytest.raises(UserError, match=message):
        train(model, 1)


def test_samples_are_counted_from_the_tensors_with_rows():
    assert (
        count_samples(take_apart({"scale": torch.tensor(1.0), "ids": ["a"], "x": (torch.zeros(5, 2),)})[0])
        == 5
    )

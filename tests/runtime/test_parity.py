"""The pipeline's numbers against plain PyTorch's."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.plan.wiring import Wiring
from csrun.runtime.updater import Updater
from modelzoo.fc_mnist.pytorch.model import MNISTModel
from tests.models import Custom, TiedLanguageModel, classifier, rows, tokens, with_layers
from tests.parity import assert_parity, assert_same_losses, sgd, start_pipeline

adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)


def mnist():
    torch.manual_seed(0)
    model = MNISTModel({"model": {"depth": 4, "hidden_size": 50, "dropout": 0.0, "activation_fn": "relu"}})
    return model, [(torch.randn(32, 1, 28, 28), torch.randint(10, (32,))) for _ in range(3)]


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize("stages", [1, 2, 3, "per_layer"])
def test_fc_mnist(tmp_path, stages, codegen):
    size = "auto" if stages == 1 else 8
    plan = assert_parity(
        *mnist(), tmp_path, num_stages=stages, micro_batch_size=size, codegen=codegen, steps=4
    )
    assert plan.num_stages == (5 if stages == "per_layer" else stages)
    assert plan.generated_code == codegen


@pytest.mark.parametrize("layer", ["fc_layers.0", "fc_layers.2", "last_layer"])
def test_the_check_fails_if_a_layer_is_left_out_of_the_update(tmp_path, monkeypatch, layer):
    apply = Updater.apply

    def forgetful(self, gradients, *rest):
        return apply(self, {name: value for name, value in gradients.items() if layer not in name}, *rest)

    monkeypatch.setattr(Updater, "apply", forgetful)
    with pytest.raises(AssertionError, match=layer):
        assert_parity(*mnist(), tmp_path, num_stages=3)


OPTIMIZERS = {
    "plain SGD": partial(torch.optim.SGD, lr=0.1, weight_decay=0.1),
    "Nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "Adam": partial(torch.optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1),
    "AMSGrad": partial(torch.optim.Adam, lr=0.01, eps=1e-3, amsgrad=True),
    "AdamW": adamw,
    "Adagrad": partial(torch.optim.Adagrad, lr=0.01, eps=1e-3),
    "Adafactor": partial(torch.optim.Adafactor, lr=0.01),
}


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(shared_cache, name):
    settings = {"num_stages": 2, "codegen": True, "steps": 5}
    assert_parity(classifier(), rows(), shared_cache, make_optimizer=OPTIMIZERS[name], **settings)


@pytest.mark.parametrize("size", [1, 4])
def test_tied_weights_on_three_stages(tmp_path, size):
    model, batches = TiedLanguageModel(), [tokens([16, 9, 3, 12], seed=seed) for seed in range(3)]
    assert_parity(
        model, batches, tmp_path, make_optimizer=adamw, steps=10, num_stages=3, micro_batch_size=size
    )
    assert model.head.weight is model.embed.weight


def test_tied_weights_when_the_stages_run_freely(tmp_path):
    ends = []
    for stages in (1, 4):
        model = TiedLanguageModel()
        settings = {"optimizer": sgd(model.parameters()), "num_stages": stages, "micro_batch_size": 2}
        with start_pipeline(
            model, [tokens([16, 9, 3, 12])], tmp_path, target_cores=1, **settings
        ) as pipeline:
            ends.append([result.loss for result in pipeline.run(range(200))])
    assert ends[0] == ends[1]


@pytest.mark.parametrize("codegen", [False, True])
def test_micro_batches_with_uneven_padding(tmp_path, codegen):
    settings = {"num_stages": 2, "micro_batch_size": 1, "codegen": codegen}
    assert (
        assert_parity(TiedLanguageModel(), [tokens([1, 7, 0, 16])], tmp_path, **settings).num_micro_batches
        == 4
    )


def test_two_losses_keep_their_own_denominators(tmp_path):
    def loss(self, batch):
        hidden = self.a(batch[0])
        sparse = torch.where(batch[1] > 2, batch[1], -100)
        return F.cross_entropy(self.b(hidden), batch[1]) + F.cross_entropy(self.c(hidden), sparse)

    assert (
        assert_parity(with_layers(loss), rows(), tmp_path, num_stages=3, micro_batch_size=2).num_micro_batches
        == 4
    )


def test_accumulation_gives_the_whole_batch_update(tmp_path):
    whole, parts, (batch,) = classifier(), classifier(), rows(16)
    assert_parity(whole, [batch], tmp_path, steps=2, num_stages=2, micro_batch_size=16)
    quarters = list(zip(*(tensor.chunk(4) for tensor in batch), strict=True))
    assert_parity(
        parts, quarters, tmp_path, steps=2, num_stages=2, micro_batch_size=2, rule={"batches_per_step": 4}
    )
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())


def test_norms_3_and_4_clipped_at_1_are_scaled_by_a_fifth(tmp_path):
    def loss(self, batch):
        return 3 * self.a(batch).sum() + 4 * self.b(batch).sum()

    model = with_layers(loss, count=0, a=nn.Linear(1, 1, bias=False), b=nn.Linear(1, 1, bias=False))
    optimizer, rule = sgd(model.parameters()), {"max_gradient_norm": 1, "reports_norms": True}
    with start_pipeline(
        model, [torch.ones(1, 1)], tmp_path, optimizer=optimizer, rule=rule, num_stages=2
    ) as pipeline:
        (result,) = pipeline.run(range(1))
    assert [optimizer.state[w]["momentum_buffer"].item() for w in model.parameters()] == pytest.approx(
        [0.6, 0.8]
    )
    assert result.gradient_norm == pytest.approx(5)
    assert result.parameter_norm == pytest.approx(torch.cat(list(model.parameters())).norm().item())


@pytest.mark.parametrize(
    "rule", [{"max_gradient_norm": 0.1, "batches_per_step": 2}, {"max_gradient_value": 0.01}]
)
def test_clipping_counts_a_tied_weight_once(tmp_path, rule):
    assert_parity(
        TiedLanguageModel(), [tokens([5, 9])], tmp_path, rule=rule, num_stages=3, micro_batch_size=1
    )


def test_dropout_does_not_depend_on_the_stage_count(tmp_path):
    runs = []
    for stages in (1, 2, 4):
        model = TiedLanguageModel(dropout=0.1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        settings = {"optimizer": optimizer, "num_stages": stages, "micro_batch_size": 2, "target_cores": 1}
        with start_pipeline(model, [tokens([16] * 4)], tmp_path, **settings) as pipeline:
            runs.append([result.loss for result in pipeline.run(range(4))])
    assert runs[0] == runs[1] == runs[2]
    assert len(set(runs[0])) == 4


def test_starting_a_pipeline_leaves_weights_buffers_and_random_state_alone(tmp_path):
    model, twin = classifier(nn.BatchNorm1d(6)), classifier(nn.BatchNorm1d(6))
    random_state = torch.get_rng_state()
    with start_pipeline(model, rows(), tmp_path, optimizer=sgd(model.parameters()), num_stages=4):
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), random_state)


def test_an_op_without_a_rule_is_not_said_to_change_the_result(tmp_path, caplog):
    model = Custom(
        lambda m, batch: m.layer(batch[0]).renorm(2, 0, 0.5).square().mean(), layer=nn.Linear(6, 6)
    )
    assert assert_parity(model, rows(), tmp_path, micro_batch_size=2).num_micro_batches == 1
    assert "2 cannot be proved exact, so it is not used: csrun has no rule for `renorm`" in caplog.text


def test_batch_norm_runs_whole_and_says_why(tmp_path, caplog):
    plan = assert_parity(classifier(nn.BatchNorm1d(6)), rows(), tmp_path, num_stages=4, micro_batch_size=2)
    assert plan.num_micro_batches == 1
    assert "micro_batch_size 2 would change the result" in caplog.text
    assert "models.py:" in next(tmp_path.glob("cs_*/compile_report.txt")).read_text()


SHAPES_OF_GRAPH = {
    "transposed across a boundary": lambda m, b: (
        m.c(m.b(m.a(b[0]).t().contiguous().t()).t()[:, :].t()).square().mean()
    ),
    "one stage feeds two": lambda m, b: (m.b(h := m.a(b[0])) * m.c(h)).mean(),
    "an unused result": lambda m, b: (m.c(b[0]), m.b(m.a(b[0])))[1].square().mean(),
    "an integer mask": lambda m, b: m.c(m.b(h := m.a(b[0])) * (h > 0).long()).square().mean(),
    "a loss from every stage": lambda m, b: (h := m.a(b[0])).abs().mean() + m.c(m.b(h)).square().sum(),
    "one layer used thrice": lambda m, b: m.a(m.b(m.a(m.c(m.a(b[0]))))).square().mean(),
    "a penalty on weights": lambda m, b: (
        m.b(m.a(b[0])).mean() + sum(w.square().sum() for w in m.parameters())
    ),
    "equal gradients": lambda m, b: F.linear(m.c(b[0]), m.a.weight + m.b.weight).square().mean(),
}


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("name", SHAPES_OF_GRAPH)
def test_shapes_of_graph(tmp_path, name, size):
    model, rule = with_layers(SHAPES_OF_GRAPH[name]), {"max_gradient_norm": 0.5}
    assert_parity(model, rows(), tmp_path, rule=rule, num_stages="per_layer", micro_batch_size=size)


@pytest.mark.parametrize("codegen", [False, True])
def test_a_transposed_tensor_crosses_a_boundary(tmp_path, codegen):
    class Transposing(nn.Linear):
        def forward(self, features):
            return super().forward(features).t().tanh()

    model = with_layers(
        lambda m, b: m.b(m.a(b[0])).square().mean(), 0, a=Transposing(6, 5), b=nn.Linear(8, 3)
    )
    assert_parity(model, rows(), tmp_path, num_stages=2, codegen=codegen)
    (boundary,) = Wiring.read(next(tmp_path.glob("cs_*/programs/*/wiring.json")).parent).boundaries
    assert [(slot.shape, slot.strides) for slot in boundary.forward] == [((5, 8), (1, 5))]


def test_a_frozen_first_stage(tmp_path):
    model = classifier()
    frozen = model.net[0].requires_grad_(False).weight.clone()
    assert_parity(model, rows(), tmp_path, num_stages=4, micro_batch_size=4)
    assert torch.equal(model.net[0].weight, frozen)


@pytest.mark.parametrize(("sizes", "micro"), [((8, 8), 3), ((1, 1), "auto"), ((8, 5, 8, 1), 4)])
def test_awkward_batch_sizes_on_four_stages(tmp_path, sizes, micro):
    assert_parity(classifier(), rows(*sizes), tmp_path, steps=5, num_stages=4, micro_batch_size=micro)


def test_sequence_lengths_in_turn(tmp_path):
    batches = [tokens([3, 8], length) for length in (8, 12, 8, 200)]
    assert_parity(TiedLanguageModel(), batches, tmp_path, steps=6, num_stages=3, micro_batch_size=1)


def test_a_buffer_that_one_shape_writes_late_and_another_reads_early(tmp_path):
    def loss(m, batch):
        logits = m.c(m.b(m.a(batch[0] + m.shift if len(batch[0]) == 4 else batch[0])))
        if len(batch[0]) == 8:
            m.shift.copy_(logits.detach().mean(0) * 5 + batch[0][0])
        return F.cross_entropy(logits, batch[1])

    model = with_layers(loss, buffers={"shift": torch.zeros(6)})
    assert_same_losses(model, rows(8, 4, 8, 4), tmp_path, 60, num_stages=3, micro_batch_size=8)


def test_a_loop_over_time_with_fewer_and_more_steps(tmp_path):
    def loss(m, batch):
        hidden = torch.zeros(8, 6)
        for step in batch[0].unbind(1):
            hidden = (m.a(step) + m.b(hidden)).tanh()
        return F.cross_entropy(m.c(hidden), batch[1])

    batches = [(torch.randn(8, length, 6), rows()[0][1]) for length in (4, 1, 9)]
    assert_same_losses(with_layers(loss), batches, tmp_path, 12, num_stages=3, micro_batch_size=4)


def test_gradients_that_are_one_tensor_seen_as_another_type(tmp_path):
    def loss(m, batch):
        return (m.a(batch[0]) * (torch.view_as_complex(m.p) + torch.view_as_complex(m.q))).abs().mean()

    model = with_layers(loss, p=nn.Parameter(torch.randn(6, 2)), q=nn.Parameter(torch.randn(6, 2)))
    # Plain PyTorch itself gives p and q one `.grad` here, and so adds each batch twice.
    reference = copy.deepcopy(model)
    reference.p.register_hook(torch.clone)
    assert_parity(model, rows(), tmp_path, rule={"batches_per_step": 2}, reference=reference)


def test_several_threads_in_a_stage_after_the_coordinator_used_its_own(tmp_path):
    torch.randn(2000, 2000).sum()
    model = with_layers(lambda m, b: m.b(m.a(b[0]).tanh()).square().mean(), width=512)
    plan = assert_parity(model, rows(256, width=512), tmp_path, num_stages=1, target_cores=2, codegen=True)
    assert plan.stages[0].threads == 2


def test_bfloat16_follows_autocast(tmp_path):
    model, reference, (batch, _) = classifier(), classifier(), rows()
    optimizer = sgd(model.parameters())
    settings = {"autocast": torch.bfloat16, "num_stages": 2, "micro_batch_size": 4, "codegen": True}
    with start_pipeline(model, [batch], tmp_path, optimizer=optimizer, **settings) as pipeline:
        (result,) = pipeline.run(range(1))
    with torch.autocast("cpu", torch.bfloat16):
        loss = reference(batch)
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), abs=1e-5) != reference(batch).item()
    for weight, twin in zip(model.parameters(), reference.parameters(), strict=True):
        assert (optimizer.state[weight]["momentum_buffer"] - twin.grad).norm() < 0.02 * twin.grad.norm()

"""Models whose Python is not static give plain PyTorch's result on CSX, compiled or not."""

import copy
import itertools
import json
import random
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from csrun.data.batch_source import MODEL_SEED, seed_generators
from csrun.errors import UserError
from csrun.optim.update_rule import UpdateRule
from csrun.trainer.trainer import Trainer
from modelzoo.common.pytorch.cb_model import step_closure

STEPS = 12
COUNTER = 0


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.norm = nn.BatchNorm1d(6, momentum=None)
        self.register_buffer("average", torch.zeros(6, 6))
        self.register_buffer("calls", torch.zeros(()))
        self.middle, self.count, self.temperature, self.scale = middle, 0, 2.0, torch.ones(())
        self.python_rng, self.numpy_rng = random.Random(3), np.random.default_rng(3)
        self.torch_rng = torch.Generator().manual_seed(3)
        self.helper = SimpleNamespace(queue=deque(maxlen=2), array=np.zeros(1))
        self.norms = []

    def forward(self, batch):
        self.calls += 1  # a batch that is run twice must still count once
        return F.cross_entropy(self.last(self.middle(self, self.first(batch["x"]), batch).tanh()), batch["y"])


def batches(sizes=(4,)):
    generator = torch.Generator().manual_seed(1)
    return [
        {"x": torch.randn(size, 6, generator=generator), "y": torch.arange(size) % 3, "n": torch.tensor(n)}
        for n, size in zip(range(4 * STEPS), itertools.cycle(sizes))
    ]


def train_plainly(model, data, per_step=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for step in range(STEPS):
        optimizer.zero_grad()
        for index in range(per_step):
            seed_generators(1, step, index, MODEL_SEED)
            (model(copy.deepcopy(data[step * per_step + index])) / per_step).backward()
        optimizer.step()


def train(model, data, folder, per_step=1, **settings):
    """Return performance.json."""
    rule = UpdateRule(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), batches_per_step=per_step)
    settings = {"max_steps": STEPS, "num_stages": 2, "codegen": False, "seed": 1, **settings}
    Trainer.from_objects(model, rule, data, target_device="CSX", model_dir=folder, **settings).run()
    return json.loads((folder / "performance.json").read_text())


def check(middle, folder, data=None, per_step=1, make=Net):
    """Compare with a plain loop, and return the number of eager steps."""
    global COUNTER
    data, reference, model = data or batches(), make(middle), make(middle)
    COUNTER = 0
    train_plainly(reference, data, per_step)
    COUNTER = 0
    performance = train(model, data, folder, per_step)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    assert model.norms == pytest.approx(reference.norms, rel=1e-4)
    assert (model.count, model.temperature) == (reference.count, reference.temperature)
    assert (performance["execution_strategy"] == "eager") == (performance.get("eager_steps") == STEPS)
    return performance.get("eager_steps", 0)


def counts(m, h, batch):
    m.count += 1
    with torch.set_grad_enabled(m.count > 4):
        return h + m.second(h)


def counts_globally(m, h, batch):
    global COUNTER
    COUNTER += 1
    return h if COUNTER < 5 else m.second(h)


def counts_in_an_array(m, h, batch):
    m.helper.array += 1
    return h if m.helper.array[0] < 5 else m.second(h)


def treats_the_first_batch_specially(m, h, batch):
    is_first, m.count = m.count == 0, 1
    return h if is_first else m.second(h)


def queues(m, h, batch):
    result = h + sum(m.helper.queue)
    m.helper.queue.append(h.detach())
    return result


STATEFUL = {
    "a counter": counts,
    "a global counter": counts_globally,
    "a counter in an array": counts_in_an_array,
    "a special first batch": treats_the_first_batch_specially,
    "a queue": queues,
    "Python's generator": lambda m, h, _: m.second(h) if random.random() < 0.5 else h,
    "NumPy's generator": lambda m, h, _: h.masked_fill(torch.tensor(np.random.rand(4, 6) < 0.3), 0),
    "its own Python generator": lambda m, h, _: m.second(h) if m.python_rng.random() < 0.5 else h,
    "its own NumPy generator": lambda m, h, _: h * m.numpy_rng.random(),
    "its own torch generator": lambda m, h, _: h + torch.randn(6, generator=m.torch_rng),
    "layer drop": lambda m, h, _: h if torch.rand([]) < 0.4 else m.second(h),
    "NumPy on a tensor": lambda m, h, batch: h * float(np.median(batch["x"].numpy())),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_stateful_python_runs_eagerly_with_one_warning(tmp_path, name):
    assert check(STATEFUL[name], tmp_path) == STEPS
    log = (tmp_path / "train/run.log").read_text()
    assert log.count("WARNING") == 1 and "So plain PyTorch runs the model" in log
    assert "test_lockstep.py:" in log
    assert "because the model cannot be compiled" in (tmp_path / "report.html").read_text()


def test_the_warning_names_the_line_and_the_attribute(tmp_path):
    check(counts, tmp_path)
    place = f"{__file__}:{counts.__code__.co_firstlineno + 1},"
    assert f"changes `count` in every batch at {place}" in (tmp_path / "train/run.log").read_text()


def test_tracing_takes_nothing_from_an_iterator(tmp_path):
    def make(middle):
        (model := Net(middle)).factors = (1 + n / 10 for n in itertools.count())
        return model

    assert check(lambda m, h, _: h * next(m.factors), tmp_path, make=make) == STEPS


@pytest.mark.parametrize(
    "middle", [lambda m, h, _: h * time.time(), lambda m, h, _: h * torch.tensor([time.time() % 1])]
)
def test_a_constant_that_differs_from_call_to_call_is_not_compiled(tmp_path, middle):
    assert train(Net(middle), batches(), tmp_path)["execution_strategy"] == "eager"


def checks_labels(m, h, batch):
    if batch["y"].max() >= 3:
        raise ValueError("A label is too large.")
    return h


def loops_over_experts(m, h, batch):
    chosen, result = F.one_hot(h[:, :2].argmax(-1), 2), torch.zeros_like(h)
    for expert in chosen.sum(0).nonzero():
        (rows,) = torch.where(chosen[:, expert[0]])
        result = result.index_add(0, rows, m.second(h[rows]) * (1 + expert[0]))
    return result


def ctc(m, h, batch):
    scores = m.second(h).view(4, 2, 3).log_softmax(-1).transpose(0, 1)
    lengths = torch.full((4,), 2), torch.ones(4, dtype=torch.int64)
    return h + F.ctc_loss(scores, batch["y"][:, None] % 2 + 1, *lengths, reduction="none")[:, None]


def fills_through_an_expanded_view(m, h, batch):
    gate, scale = batch["x"][0].abs(), batch["x"].abs()
    gate.expand(3, -1).fill_(2.0)
    scale[:, None].expand(-1, 3, -1)[:, -1, :2] = 0.5
    return h * gate * scale


COMPILED = {
    "a check that only raises": checks_labels,
    "a branch on the batch": lambda m, h, batch: m.second(h) if batch["n"] % 3 else h,
    "a loop count in the batch": lambda m, h, batch: sum(m.second(h) for _ in range(1 + batch["n"] % 2)),
    "a branch on a buffer": lambda m, h, _: m.second(h) if m.calls > 4 else h,
    "torch.equal": lambda m, h, batch: m.second(h) if torch.equal(batch["y"], batch["y"].abs()) else h,
    "a rare branch on activations": lambda m, h, _: (
        m.second(h) if torch.isfinite(h).all() else h.clamp(-1, 1)
    ),
    "a branch on a constant": lambda m, h, _: m.second(h) if torch.arange(len(h)).sum() > 2 else h,
    "layer drop of 0": lambda m, h, _: h if torch.rand([]) < 0.0 else m.second(h),
    "layer drop of 0, as a number": lambda m, h, _: h if torch.rand(1).item() < 0.0 else m.second(h),
    "a distribution": lambda m, h, _: torch.distributions.Normal(h, 1.5).log_prob(h.tanh()),
    "a cumulative BatchNorm": lambda m, h, _: m.norm(h.tanh()),
    "CTC": ctc,
    "a fill through an expanded view": fills_through_an_expanded_view,
}


@pytest.mark.parametrize("name", COMPILED)
def test_guarded_models_are_compiled(tmp_path, name):
    assert check(COMPILED[name], tmp_path) == 0


@pytest.mark.parametrize("per_step", [1, 2])
def test_a_batch_that_fails_a_guard_on_activations_runs_eagerly(tmp_path, per_step):
    def middle(m, h, batch):
        return m.second(h) if h.abs().mean() + batch["n"] % 7 < 6 else h

    assert 0 < check(middle, tmp_path, per_step=per_step) < STEPS


@pytest.mark.parametrize(("per_step", "eager_steps"), [(1, 0), (2, STEPS)])
def test_a_hook_that_clips_gradients(tmp_path, per_step, eager_steps):
    def middle(m, h, batch):
        h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return h

    assert check(middle, tmp_path, per_step=per_step) == eager_steps


def test_a_loop_that_the_router_decides(tmp_path):
    assert check(loops_over_experts, tmp_path) < STEPS


@pytest.mark.parametrize("per_step", [1, 2, 4])
def test_a_later_shape_that_is_not_static_does_not_end_the_run(tmp_path, per_step):
    def middle(m, h, batch):
        return h * m.python_rng.random() if len(h) == 3 else m.norm(m.second(h))

    assert 0 < check(middle, tmp_path, batches([4] * 5 + [3]), per_step) < STEPS


def asserts(m, h, batch):
    assert batch["n"] < 5, "too late"
    return h


def torch_checks(m, h, batch):
    torch._check_value((batch["n"] < 5).item(), lambda: "too late")
    return h


def makes_a_distribution(m, h, batch):
    return torch.distributions.Normal(h, 4.5 - batch["n"], validate_args=True).log_prob(h.tanh())


def checks_activations(m, h, batch):
    if (h * (batch["n"] > 4)).abs().sum() > 0:
        raise KeyError("too late")
    return h


@pytest.mark.parametrize(
    ("middle", "error"),
    [
        (asserts, AssertionError),
        (torch_checks, ValueError),
        (checks_activations, KeyError),
        (makes_a_distribution, ValueError),
    ],
)
def test_a_check_raises_what_plain_pytorch_raises(tmp_path, middle, error):
    with pytest.raises(error, match=r"too late|invalid parameter"):
        train(Net(middle), batches(), tmp_path, checkpoint_steps=3)
    assert [path.name for path in tmp_path.glob("*.mdl")] == ["checkpoint_3.mdl"]


@step_closure
def note_norm(m):
    m.norms.append(m.second.weight.norm().item())


@step_closure
def update_average(m):
    m.average.lerp_(m.second.weight.detach(), 0.1)


@step_closure
def clip(m):
    m.second.weight.data.clamp_(-0.2, 0.2)


@step_closure
def clip_rarely(m):
    m.norms.append(1.0)
    if len(m.norms) == 5:
        m.second.weight.data.clamp_(-0.1, 0.1)


@step_closure
def anneal(m):
    m.temperature *= 0.7


@step_closure
def anneal_a_tensor(m):
    m.scale.data.mul_(0.9)


@step_closure
def freeze_once(m):
    m.count += 1
    if m.count == 2:
        m.first.requires_grad_(False)


@pytest.mark.parametrize(
    ("closure", "eager_steps"),
    [
        (note_norm, [0]),
        (update_average, [0]),
        (clip_rarely, [1]),
        (freeze_once, range(1, STEPS)),
        (clip, [STEPS]),
        (anneal, [STEPS]),
        (anneal_a_tensor, [STEPS]),
    ],
)
def test_a_step_closure_sees_and_changes_what_it_would_in_plain_pytorch(tmp_path, closure, eager_steps):
    def middle(m, h, batch):
        h = m.second(h)
        closure(m)
        return h * m.scale / m.temperature

    assert check(middle, tmp_path) in eager_steps


@step_closure
def clip_tensor(weight):
    weight.clamp_(-0.2, 0.2)


@step_closure
def move_towards(average, weight):
    average.lerp_(weight, 0.1)


@step_closure
def shift_bank(m):
    m.bank.data[0] += 0.1


def captures(m, h):
    step_closure(lambda: m.norms.append(h.norm().item()))()


@pytest.mark.parametrize(
    "call",
    [
        lambda m, h: clip_tensor(m.second.weight),
        lambda m, h: clip_tensor(m.second.weight.data[1:]),
        lambda m, h: move_towards(m.average, m.second.weight),
        lambda m, h: move_towards(m.scale, h.mean()),
        lambda m, h: shift_bank(m),
        captures,
    ],
)
def test_a_step_closure_works_on_the_models_own_tensors(tmp_path, call):
    def make(middle):
        (model := Net(middle)).bank = torch.zeros(2**18, 6)  # too large for a snapshot to copy
        return model

    def middle(m, h, batch):
        call(m, h)
        return m.second(h) * m.scale + m.bank[0]

    check(middle, tmp_path, make=make)


def test_a_step_closure_that_changes_the_data(tmp_path):
    class Curriculum:
        def __init__(self, batches):
            self.batches, self.level = batches, 1.0

        def __getitem__(self, index):
            return self.batches[index] | {"x": self.batches[index]["x"] * self.level}

        def __len__(self):
            return len(self.batches)

    def run(device):
        data, harder = Curriculum(batches()), step_closure(lambda: setattr(data, "level", data.level + 0.3))
        model = Net(lambda m, h, _: harder() or h)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        settings = {"max_steps": STEPS, "codegen": False, "model_dir": tmp_path / device}
        Trainer.from_objects(model, optimizer, DataLoader(data, None), target_device=device, **settings).run()
        return model.state_dict()

    torch.testing.assert_close(run("CSX"), run("CPU"))


def test_a_tensor_that_training_stores_and_evaluation_reads(tmp_path):
    def middle(m, h, batch):
        if m.training:
            m.spread = h.detach().std()
            return h
        return h / m.spread

    assert check(middle, tmp_path) == STEPS


def test_a_tensorboard_writer_does_not_prevent_compiling(tmp_path):
    with SummaryWriter(tmp_path / "own") as writer:
        log = step_closure(lambda value: writer.add_scalar("mean", value))
        assert check(lambda m, h, _: log(h.mean()) or h, tmp_path) == 0


def test_a_nan_in_a_guard_and_a_cycle_in_the_batch(tmp_path):
    data = [batch | {"t": torch.tensor(torch.nan if batch["n"] == 4 else 1.0)} for batch in batches()]
    for batch in data:
        batch["itself"] = batch
    assert check(lambda m, h, batch: m.second(h) if batch["t"].item() > 0.5 else h, tmp_path, data) == 1


def test_one_key_makes_the_fallback_an_error(tmp_path):
    with pytest.raises(UserError, match=r"(?s)changes `count`.*set runconfig\.eager_fallback"):
        train(Net(counts), batches(), tmp_path, eager_fallback=False)


def test_the_user_can_vouch_for_a_model(tmp_path):
    def middle(m, h, batch):
        m.count += 1
        return m.second(h)

    assert train(Net(middle), batches(), tmp_path, assume_static=True)["execution_strategy"] == "pipeline"


def test_weight_streaming_has_no_fallback(tmp_path):
    with pytest.raises(UserError, match=r"(?s)changes `count`.*weight streaming cannot offer"):
        train(Net(counts), batches(), tmp_path, execution_strategy="weight_streaming")


def test_validation_fails_for_what_cannot_be_compiled_and_passes_with_guards(tmp_path, capsys):
    def validate(middle):
        model = Net(middle)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        Trainer.from_objects(model, optimizer, batches(), validate_only=True, model_dir=tmp_path).run()

    with pytest.raises(UserError, match="changes `count`"):
        validate(counts)
    validate(checks_labels)
    assert "Validation passed" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Python's generator", "a branch on the batch"])
def test_a_resumed_run_ends_on_the_same_bits(tmp_path, name):
    middle = (STATEFUL | COMPILED)[name]
    unbroken, resumed = Net(middle), Net(middle)
    train(unbroken, batches(), tmp_path / "unbroken", compile_dir=tmp_path)
    train(Net(middle), batches(), tmp_path / "resumed", compile_dir=tmp_path, max_steps=6)
    train(resumed, batches(), tmp_path / "resumed", compile_dir=tmp_path)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)

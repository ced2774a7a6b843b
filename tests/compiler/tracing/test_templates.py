"""A trace that is made from a symbolic one must be the trace that running the model would give."""

import logging
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.compiler.cache import fingerprint
from csrun.compiler.request import CompileRequest, PipelineSettings
from csrun.compiler.tracing import templates
from csrun.compiler.tracing.templates import Tracer
from csrun.data.batch_layout import take_apart
from csrun.errors import UserError
from csrun.model_api.host_calls import call_on_host
from tests.compiler.test_hugging_face import MODELS, build
from tests.models import with_layers
from tests.parity import sgd


@pytest.fixture
def lengths_traced(monkeypatch):
    """Checks each trace against a new tracer's, and returns the batches for which the model was run."""
    runs, trace = [], templates.trace
    monkeypatch.setattr(templates, "trace", lambda *args, **named: runs.append(args) or trace(*args, **named))

    def check(model, make_batch, lengths, *, training=True):
        request = CompileRequest(PipelineSettings(Path()), sgd(model.parameters()) if training else None)
        tracer, traced = Tracer(model, request), []
        for length in lengths:
            layout = take_apart(make_batch(length))[0]
            runs.clear()
            graph = tracer.trace(layout)
            if runs:
                traced.append(length)
            else:
                expected = Tracer(model, request).trace(layout)
                assert fingerprint(graph)[:1] == fingerprint(expected)[:1], f"the graph for {length}"
                assert graph.host_calls == expected.host_calls
        return traced

    return check


def sequences(length):
    return [torch.zeros(4, length, 6)]


def text(length):
    return {key: torch.ones(4, length, dtype=torch.long) for key in ("input_ids", "attention_mask", "labels")}


@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_models_stop_being_traced(lengths_traced, name):
    assert lengths_traced(build(name), text, [9, 5, 12, 4, 16, 33, 1]) == [9, 5, 12, 1]


def test_evaluation_with_two_lengths_that_vary_apart(lengths_traced):
    def pair(lengths):
        return {**text(lengths[0]), "labels": text(lengths[1])["labels"]}

    lengths = [(9, 5), (7, 6), (12, 8), (6, 6), (5, 20)]
    assert lengths_traced(build("t5"), pair, lengths, training=False) == lengths[:3]


def test_sizes_that_were_equal_so_far_may_part(lengths_traced):
    model = with_layers(lambda m, b: m.a(b[0]).mean() + m.b(b[1]).mean())
    lengths = [(3, 3), (4, 4), (5, 5), (6, 6), (6, 7)]
    traced = lengths_traced(model, lambda pair: sequences(pair[0]) + sequences(pair[1]), lengths)
    assert traced == [*lengths[:3], (6, 7)]


def test_each_side_of_a_branch_on_the_length_gets_a_template(lengths_traced):
    model = with_layers(lambda m, b: (m.a(b[0]) if b[0].shape[1] < 10 else m.b(b[0]).tanh()).mean())
    assert lengths_traced(model, sequences, [3, 4, 5, 9, 10, 11, 12, 13, 6]) == [3, 4, 5, 10, 11, 12]


def overwrite_the_start(m, x):
    hidden = m.a(x).clone()
    hidden[:, :8] = 0
    return hidden


USES_OF_THE_LENGTH = {
    "a remainder": lambda m, x: F.pad(m.a(x), (0, 0, 0, -x.shape[1] % 4)).unflatten(1, (-1, 4)).amax(2),
    "a float": lambda m, x: m.a(x) * x.shape[1] ** -0.5,
    "a loop": lambda m, x: sum(m.a(x[:, step]) for step in range(x.shape[1])),
    "a dict key": lambda m, x: m.a(x) * {8: 2.0}.get(x.shape[1], 1.0),
    "a text": lambda m, x: m.a(x) * len(f"{x.shape[1]}"),
    "isinstance": lambda m, x: m.a(x) * (2 if isinstance(x.shape[1], int) and x.shape[1] > 7 else 1),
    "a table that ends": lambda m, x: m.a(x)[:, :12] + m.table[: x.shape[1]],
    "a write to a part or the whole": overwrite_the_start,
    "a literal": lambda m, x: m.a(x) / torch.tensor(x.shape[1]),
    "a mask": lambda m, x: m.a(x)[x[..., 0] > 0],
    "dropout": lambda m, x: F.dropout(m.a(x), 0.5),
    "a convolution": lambda m, x: F.conv1d(m.a(x).mT, m.table[:6, :, None].expand(6, 6, 3), None, 2, 1),
    "a closure's argument": lambda m, x: call_on_host(print, x.shape[1]) or m.a(x),
    "a closure's cell": lambda m, x: call_on_host(lambda n=x.shape[1]: n) or m.a(x),
}


@pytest.mark.parametrize("name", USES_OF_THE_LENGTH)
@pytest.mark.parametrize("first", [[3, 5, 7], [9, 10, 11]])
def test_every_use_of_the_length_gives_the_concrete_trace(lengths_traced, name, first):
    use = USES_OF_THE_LENGTH[name]
    model = with_layers(lambda m, b: use(m, b[0]).sum(), table=nn.Parameter(torch.ones(12, 6)))
    assert lengths_traced(model, sequences, [*first, 2, 4, 6, 8, 12, 13, 100])[:3] == first


def test_a_model_that_needs_plain_numbers_is_traced_each_time_and_says_so(lengths_traced, caplog):
    caplog.set_level(logging.INFO)
    model = with_layers(lambda m, b: sum(m.a(step) for step in b[0].unbind(1)).sum())
    assert lengths_traced(model, sequences, range(2, 12)) == list(range(2, 12))
    assert caplog.text.count("is traced again. The model needs a size as a plain number") == 1


def test_a_length_that_the_model_refuses_is_still_refused(lengths_traced):
    model = with_layers(lambda m, b: (m.a(b[0]) + torch.ones(8, 6)[: b[0].shape[1]]).sum())
    assert lengths_traced(model, sequences, [3, 4, 5, 6]) == [3, 4, 5]
    with pytest.raises(UserError, match="Cannot compile the model"):
        lengths_traced(model, sequences, [3, 4, 5, 9])

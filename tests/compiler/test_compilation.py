"""The compile's files, and when they are reused."""

import json
import logging

import psutil
import pytest
import torch
from torch import nn

from csrun.compiler.compilation import Compilation
from csrun.compiler.request import CompileRequest, PipelineSettings
from csrun.compiler.tracing.weightless import build_without_weights
from csrun.data.batch_layout import take_apart
from csrun.errors import UserError
from tests.models import Custom, TiedLanguageModel, classifier, rows, tokens
from tests.parity import assert_parity, sgd


@pytest.fixture(autouse=True)
def info_messages(caplog):
    caplog.set_level(logging.INFO)


def compile_model(folder, model=None, batch=None, optimizer=sgd, **settings):
    model = model or classifier()
    settings = PipelineSettings(folder, **{"codegen": False, "target_cores": 2, **settings})
    request = CompileRequest(settings, optimizer and optimizer(model.parameters()))
    compiled = Compilation(model, take_apart(batch or rows()[0])[0], request)
    compiled.build()
    return compiled


def test_the_folder_holds_the_plan_the_placement_and_the_reports(tmp_path):
    folder = compile_model(tmp_path, num_stages=3, micro_batch_size=2).folder
    assert list(tmp_path.iterdir()) == [folder] and folder.name.removeprefix("cs_").isdecimal()
    plan, placement = (json.loads((folder / name).read_text()) for name in ("plan.json", "placement.json"))
    assert (plan["num_stages"], plan["num_micro_batches"]) == (3, 4)
    assert [region["name"] for region in placement["regions"]] == ["net.0", "net.2", "net.4", "net.6"]
    assert {region["stage"] for region in placement["regions"]} == {0, 1, 2}
    assert all(
        (folder / name).stat().st_size for name in ("placement.svg", "compile_report.txt", "xla_service.log")
    )


def test_weights_and_rates_do_not_change_the_key(tmp_path, caplog):
    first = compile_model(tmp_path, build_without_weights(classifier))
    second = compile_model(tmp_path, optimizer=lambda weights: torch.optim.SGD(weights, lr=3))
    assert first.folder == second.folder
    assert f"Reusing the cached compile in {first.folder}" in caplog.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"num_stages": 2}, "num_stages (auto -> 2)"),
        ({"batch": rows(4)[0]}, "batch ((float32[8, 6], int64[8]) -> (float32[4, 6], int64[4]))"),
        ({"model": classifier(nn.ReLU())}, "the model's graph"),
        ({"optimizer": torch.optim.Adam}, "optimizer (SGD -> Adam)"),
        ({"target_cores": 4}, "cores (2 -> 4)"),
        ({"optimizer": None}, "no earlier eval compile"),
    ],
)
def test_a_miss_says_what_changed(tmp_path, caplog, change, reason):
    assert compile_model(tmp_path).folder != compile_model(tmp_path, **change).folder
    assert reason in caplog.text


def test_a_constant_is_part_of_the_graph(tmp_path):
    for scale in (2.0, 3.0):
        model = Custom(
            lambda m, b: (m.a(b[0]) * m.scale).square().mean(),
            a=nn.Linear(6, 6),
            scale=torch.full((6,), scale),
        )
        assert_parity(model, rows(), tmp_path, steps=1)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("pattern", ["plan.json", "programs/*/stage_0.py", "programs/*/checksums.json"])
def test_a_damaged_cache_is_built_again(tmp_path, caplog, pattern):
    assert_parity(classifier(), rows(), tmp_path, steps=1)
    next(tmp_path.glob(f"cs_*/{pattern}")).write_text("{")
    assert_parity(classifier(), rows(), tmp_path, steps=1)
    assert "is damaged" in caplog.text


def test_a_resumed_job_keeps_its_plan_on_other_cores_and_says_when_it_cannot(tmp_path, caplog):
    first = compile_model(tmp_path, target_cores=1)
    assert compile_model(tmp_path, target_cores=4).plan != first.plan
    assert compile_model(tmp_path, target_cores=4, resumed_plan=first.plan_record).plan == first.plan
    assert "a new one is made" not in caplog.text
    assert compile_model(tmp_path, num_stages=3, resumed_plan=first.plan_record).plan.num_stages == 3
    assert "a new one is made" in caplog.text


def test_another_node_gets_the_same_programs_from_a_plan_that_names_no_layer(tmp_path):
    first = compile_model(tmp_path / "first", num_systems=2, num_nodes=2)
    told = json.dumps(first.node_plan)
    other = compile_model(tmp_path / "other", num_systems=2, num_nodes=2, node_plan=json.loads(told))
    assert other.program_key == first.program_key and "net.0" not in told


def test_without_a_compiler_the_same_graphs_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not assert_parity(classifier(), rows(), tmp_path, codegen=True).generated_code
    assert "No C++ compiler" in caplog.text


def test_a_layer_name_stays_text_in_the_programs(tmp_path):
    name = "x'\n\"); raise SystemExit #{0}"
    model = Custom(
        lambda m, batch: m.layers[name](batch[0]).mean(), layers=nn.ModuleDict({name: nn.Linear(6, 6)})
    )
    assert assert_parity(model, rows(), tmp_path, codegen=True).regions[0].name == f"layers.{name}"


def test_a_model_without_weights_keeps_its_ties(tmp_path):
    light = build_without_weights(TiedLanguageModel)
    assert light.head.weight is light.embed.weight
    assert (
        compile_model(tmp_path, light, tokens([2])).key
        == compile_model(tmp_path, TiedLanguageModel(), tokens([2])).key
    )


def test_a_model_past_the_fabric_validates_in_little_memory_and_is_then_refused(tmp_path):
    def build():
        layers = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(16)))
        return Custom(lambda m, batch: m.layers(batch[0]).mean(), layers=layers)

    before = psutil.Process().memory_info().rss
    model = build_without_weights(build)
    with pytest.raises(UserError, match="weight streaming"):
        compile_model(tmp_path, model, [torch.zeros(2, 16384)], strategy="pipeline")
    assert psutil.Process().memory_info().rss - before < 2**29

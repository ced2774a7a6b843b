import pytest
import torch
from torch import nn

from csrun.compiler import compilation
from csrun.compiler.ir.graph import Kernel
from csrun.compiler.planning import timing
from csrun.compiler.planning.planner import Planner
from csrun.errors import UserError
from csrun.system import host
from tests.compiler.test_compilation import compile_model
from tests.models import Custom, TiedLanguageModel, tokens
from tests.parity import assert_parity


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("winner", list(Kernel))
def test_whichever_kernel_is_fastest_is_used_named_and_right(tmp_path, monkeypatch, winner, size):
    race = timing._race

    def as_on_another_processor(calls, clock):
        return {kernel: 1e-3 if kernel is winner else 2e-3 for kernel in race(calls, clock)}

    monkeypatch.setattr(timing, "_race", as_on_another_processor)
    batches = [tokens([16, 5]), tokens([3, 5], length=7)]
    plan = assert_parity(
        TiedLanguageModel(), batches, tmp_path, num_stages=2, micro_batch_size=size, codegen=True
    )
    matmuls = {
        name: kernel
        for name, kernel in plan.kernels.items()
        if name.startswith(("mm", "addmm", "accumulate_product"))
    }
    assert set(matmuls.values()) == {winner}
    report = next(tmp_path.glob("cs_*/compile_report.txt")).read_text().splitlines()
    assert all(any(line.startswith(winner) and line.endswith(name) for line in report) for name in matmuls)
    programs = list(tmp_path.glob("cs_*/programs/*/stage_1.py"))
    assert len(programs) == len(batches)
    for program in programs:  # the shape that was not timed uses the same kernels
        text = program.read_text()
        assert ("onednn_mm" in text, "aten.mm." in text) == (winner is Kernel.ONEDNN, winner is Kernel.TORCH)


def deep(*between):
    layers = nn.Sequential(*(layer for _ in range(36) for layer in (nn.Linear(16, 16), nn.GELU(), *between)))
    return Custom(lambda m, batch: m.layers(batch[0]).square().mean(), layers=layers)


def plan_within(folder, monkeypatch, model, memory, **settings):
    monkeypatch.setattr(host, "tensor_memory", lambda: memory)
    return compile_model(folder, model, [torch.zeros(1024, 16)], target_cores=1, **settings).plan


def test_less_memory_first_splits_the_batch_further(tmp_path, monkeypatch):
    roomy = plan_within(tmp_path, monkeypatch, deep(), 2**30)
    tight = plan_within(tmp_path, monkeypatch, deep(), roomy.est_bytes // 2)
    assert tight.num_micro_batches > roomy.num_micro_batches and not tight.recomputes
    assert tight.est_bytes <= roomy.est_bytes // 2


def test_a_batch_that_cannot_be_split_is_recomputed_then_streamed_and_then_refused(tmp_path, monkeypatch):
    def within(memory, **settings):
        return plan_within(tmp_path, monkeypatch, deep(nn.BatchNorm1d(16)), memory, **settings)

    roomy = within(2**30)
    assert not roomy.recomputes and not roomy.streams_weights
    tight = within(roomy.est_bytes // 2)
    assert tight.recomputes and not tight.streams_weights
    assert within(roomy.est_bytes // 8).streams_weights
    with pytest.raises(UserError, match=r"The pipeline needs at least \d+ MiB .* weight streaming"):
        within(roomy.est_bytes // 8, strategy="pipeline")
    with pytest.raises(UserError, match=r"Weight streaming needs at least \d+ MiB"):
        within(roomy.est_bytes // 500)


def test_streaming_that_was_only_a_way_out_is_not_reused_where_a_pipeline_fits(tmp_path, monkeypatch):
    model = deep(nn.BatchNorm1d(16))
    monkeypatch.setattr(host, "tensor_memory", lambda: 2**20)
    tight = compile_model(tmp_path, model, [torch.zeros(1024, 16)], target_cores=1)
    assert tight.plan.overflow
    for resumed in (None, tight.plan_record):
        assert not plan_within(tmp_path, monkeypatch, model, 2**30, resumed_plan=resumed).streams_weights


def test_more_cores_and_nodes_are_predicted_and_labelled(tmp_path):
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    model = Custom(lambda m, batch: m.layers(batch[0]).square().mean(), layers=layers)
    compiled = compile_model(tmp_path, model, [torch.zeros(64, 256, 256)], target_cores=1)
    one_node = [forecast for forecast in compiled.plan.forecasts if forecast.nodes == 1]
    assert [forecast.cores for forecast in one_node] == [2, 4, 8, 16, 32, 64]
    for forecast in compiled.plan.forecasts:
        speed_up = forecast.samples_per_sec / compiled.plan.est_samples_per_sec
        assert 1 < speed_up <= forecast.nodes * forecast.cores
    assert "a prediction; nothing here is measured" in (compiled.folder / "compile_report.txt").read_text()


def test_multireplica_lets_a_model_of_one_region_use_several_cores(tmp_path):
    model = Custom(lambda m, batch: m.layer(batch[0]).square().mean(), layer=nn.Linear(64, 64))
    plan = compile_model(tmp_path, model, [torch.zeros(2**14, 64)], target_cores=8, multireplica=True).plan
    assert plan.num_systems > 1 and plan.num_micro_batches % plan.num_systems == 0


@pytest.mark.parametrize(("width", "threads"), [(8, 1), (2048, 2)])
def test_a_stage_leaves_a_core_to_the_input_only_where_loading_is_much_of_a_step(tmp_path, width, threads):
    model = Custom(lambda m, batch: m.layer(batch[0]).square().mean(), layer=nn.Linear(784, width))
    plan = compile_model(tmp_path, model, [torch.zeros(128, 784)], target_cores=2, num_stages=1).plan
    assert plan.stages[0].threads == threads


def test_auto_goes_down_to_one_sample_of_a_large_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "_fits", lambda self, plan: plan.num_micro_batches == plan.batch_size)
    assert compile_model(tmp_path, TiedLanguageModel(), tokens([5] * 300)).plan.num_micro_batches == 300


def test_the_programs_are_built_from_the_graph_that_the_planner_lowered(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "lower", lambda *_, **__: pytest.fail("the graph was lowered again"))
    assert compile_model(tmp_path, micro_batch_size=2).plan.num_micro_batches == 4


def test_kernels_are_keyed_as_in_released_checkpoints(tmp_path):
    plan = compile_model(tmp_path, micro_batch_size=2).plan
    assert "accumulate_product [6x2/1,6] [2x6] -> [6x6]" in plan.kernels

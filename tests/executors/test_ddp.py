"""Real ranks on gloo and loopback. Most are forked from one server, which saves each an import of torch."""

import multiprocessing
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.executors import ranked
from tests.trainer import toy
from tests.trainer.toy import assert_identical, make_params, run_toy, saved, saved_steps, scalars

NOISY = {"model": {"dropout": 0.2}, "train_input": {"batch_size": 4, "shuffle": True, "noise": 0.1}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_ranks(model_dir, count=2, float16=False, **changes):
    """Each rank's exit code and output. No torchrun ends the others when one fails."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.executors.ranked", "torch._dynamo"])
    logs = [model_dir.with_name(f"{model_dir.name}-{rank}.log") for rank in range(count)]
    if "dist_addr" not in changes:
        (store := model_dir.with_suffix(".store")).unlink(missing_ok=True)
        changes["init_method"] = store.as_uri()
    params = make_params(model_dir, **changes)
    ranks = [
        context.Process(target=ranked.run_as_rank, args=(rank, count, params, logs[rank], float16))
        for rank in range(count)
    ]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks], [log.read_text() for log in logs]
    finally:
        for process in ranks:
            process.kill()


def train(model_dir, **changes):
    codes, outputs = run_ranks(model_dir, **changes)
    assert not any(codes) and None not in codes, outputs
    return outputs


def assert_close(first, second):
    torch.testing.assert_close(first["model"], second["model"])
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"])
    assert first["dataloader"] == second["dataloader"]


@pytest.mark.parametrize("scheduler", ["step", "plateau"])
def test_all_ranks_follow_the_users_scheduler_and_stop_early(tmp_path, scheduler):
    stopping = {"early_stopping_patience": 2, "early_stopping_min_delta": 9, "max_steps": 20}
    settings = {"model": {"scheduler": scheduler}, "mode": "train_and_eval", "eval_frequency": 2, **stopping}
    train(tmp_path / "many", **settings)
    run_toy(tmp_path / "one", ranked.code_for(settings), optimizer={"grad_accum_steps": 2}, **settings)
    assert saved_steps(tmp_path / "many") == [6]
    assert_close(saved(tmp_path / "many", 6), saved(tmp_path / "one", 6))


@pytest.mark.parametrize(("count", "accumulated", "workers"), [(2, 1, 0), (3, 2, 2)])
def test_ranks_equal_one_process_that_accumulates(tmp_path, count, accumulated, workers):
    def settings(batches):
        return NOISY | {
            "model": NOISY["model"] | {"weighted": count == 3},
            "train_input": NOISY["train_input"] | {"size": 42, "num_workers": workers},
            "optimizer": {"grad_accum_steps": batches, "max_gradient_norm": 0.5, "weight_decay": 0.1},
            "mode": "train_and_eval",
        }

    many, one = tmp_path / "many", tmp_path / "one"
    outputs = train(many, count=count, **settings(accumulated))
    run_toy(one, ranked.CODE, **settings(accumulated * count))
    assert_close(saved(many, 6), saved(one, 6))
    for mode, tag in [("train", "loss"), ("eval", "loss"), ("eval", "eval/accuracy")]:
        assert scalars(many / mode)[tag] == pytest.approx(scalars(one / mode)[tag], rel=1e-5)
    assert [output.count("| Train") for output in outputs] == [6] + [0] * (count - 1)
    assert len(list(many.glob("*.mdl"))) == len(list(many.glob("train/events*"))) == 1


@pytest.mark.parametrize("shards_itself", [False, True])
def test_each_sample_is_seen_once_and_the_main_process_evaluates(tmp_path, shards_itself):
    (record := tmp_path / "record").mkdir()
    outputs = train(
        tmp_path / "run",
        mode="train_and_eval",
        num_epochs=1,
        seed=None,
        main_process_id=1,
        dist_addr=f"127.0.0.1:{free_port()}",
        model={"record": str(record)},
        train_input={"batch_size": 4, "shuffle": True, "shards_itself": shards_itself},
    )
    seen = {path.name: list(map(float, path.read_text().split())) for path in record.iterdir()}
    assert seen.keys() == {"0-False-True", "1-True-True", "1-True-False"}
    for values, size in [(seen["0-False-True"] + seen["1-True-True"], 40), (seen["1-True-False"], 10)]:
        assert sorted(values) == sorted(toy.Points({"size": size}).inputs[:, 0].tolist())
    assert "Processed 40 sample" in outputs[1] and "INFO" not in outputs[0]
    assert "no effect" not in outputs[1]


@pytest.mark.parametrize(("main", "float16"), [(0, False), (1, True)])
def test_sigterm_on_any_rank_saves_one_step_and_the_resume_is_exact(tmp_path, main, float16):
    optimizer = {"optimizer_type": "AdamW", "steps_per_increase": 2, "initial_loss_scale": 2**18}
    settings = NOISY | {"model": {"dropout": 0.2, "batch_norm": True}, "optimizer": optimizer}
    settings |= {"float16": float16, "main_process_id": main}
    fault = {"model": settings["model"] | {"fault": (0, 3, "term")}}
    codes, outputs = run_ranks(tmp_path / "broken", **settings | fault)
    assert codes == [143, 143], outputs
    assert saved_steps(tmp_path / "broken") == [3]
    train(tmp_path / "broken", **settings)
    train(tmp_path / "whole", **settings)
    resumed, whole = saved(tmp_path / "broken", 6), saved(tmp_path / "whole", 6)
    assert_identical(resumed, whole)
    assert whole["optimizer"]["state"] and resumed.get("grad_scaler") == whole.get("grad_scaler")
    assert ("grad_scaler" in whole) == float16


@pytest.mark.parametrize(
    ("rank", "fault", "message", "tracebacks"),
    [
        (1, "nan", "The loss at step 3 is nan", 0),
        (1, "error", "The run failed on rank 1: ZeroDivisionError", 1),
        (0, "error", "ZeroDivisionError", 1),
        (1, "kill", "it lost another process", 0),
    ],
)
def test_a_fault_on_one_rank_ends_all(tmp_path, rank, fault, message, tracebacks):
    codes, outputs = run_ranks(tmp_path / "run", checkpoint_steps=2, model={"fault": (rank, 3, fault)})
    assert codes == [1, -9 if fault == "kill" else 1], outputs
    assert message in outputs[0] and message in (tmp_path / "run/train/run.log").read_text()
    assert "".join(outputs).count("Traceback") == tracebacks
    assert saved_steps(tmp_path / "run") == [2]


def test_sync_batchnorm_is_refused_on_the_cpu(tmp_path):
    codes, outputs = run_ranks(tmp_path / "run", sync_batchnorm=True, model={"batch_norm": True})
    assert codes == [1, 1] and "sync_batchnorm needs GPUs" in outputs[0]


@pytest.mark.parametrize(
    "device",
    [
        "CPU",
        pytest.param("GPU", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")),
    ],
)
def test_torchrun(tmp_path, device):
    (params := tmp_path / "params.yaml").write_text(yaml.safe_dump(make_params(tmp_path / "many")))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*torchrun, f"--master-port={free_port()}", Path(toy.__file__), device, "-p", params],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(rf"Train Device={device}, Step=(\d)", done.stdout) == list("123456")
    run_toy(tmp_path / "one", target_device=device, optimizer={"grad_accum_steps": 2})
    assert_close(saved(tmp_path / "many", 6), saved(tmp_path / "one", 6))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_sync_batchnorm_takes_the_statistics_of_both_batches(tmp_path):
    settings = {"target_device": "GPU", "model": {"batch_norm": True}, "max_steps": 2}
    train(tmp_path / "many", sync_batchnorm=True, **settings)
    run_toy(tmp_path / "one", ranked.CODE, train_input={"batch_size": 16}, **settings)
    many, one = (saved(tmp_path / name, 2)["model"]["batch_norm.running_var"] for name in ("many", "one"))
    torch.testing.assert_close(many, one)

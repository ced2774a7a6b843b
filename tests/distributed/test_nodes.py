"""A job on several nodes: network namespaces joined by a virtual cable, or processes on one host."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
import yaml

from csrun.compiler.compilation import Compilation
from csrun.distributed.nodes import LOST_AFTER_SECONDS
from csrun.system.supervisor import Supervisor
from tests.trainer import toy

ADDRESSES = ("10.213.0.1", "10.213.0.2")
PATIENCE = 4 * LOST_AFTER_SECONDS


class Hosts:
    def __init__(self, folder):
        self.folder, self.jobs = folder, []
        self.names = [f"csrun-{secrets.token_hex(4)}" for _ in ADDRESSES]

    def ip(self, node, line):
        subprocess.run(["ip", "-netns", self.names[node], *line.split()], check=True)

    def start(self, node, **changes):
        params = toy.make_params(self.folder / "two", **{"target_device": "CSX", "codegen": False, **changes})
        (path := self.folder / f"params_{node}.yaml").write_text(yaml.safe_dump(params))
        variables = {"CSRUN_NODES": "2", "CSRUN_NODE": str(node), "CSRUN_HEAD": f"{ADDRESSES[0]}:29400"}
        command = ["ip", "netns", "exec", self.names[node], sys.executable, toy.__file__, "--params", path]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.jobs.append(subprocess.Popen(command, env=os.environ | variables, text=True, **pipes))
        return self.jobs[-1]

    def training(self):
        first, second = (self.start(node, max_steps=10**9, log_steps=50, num_stages=2) for node in (0, 1))
        assert any("| Train" in line for line in first.stdout), first.stderr.read()
        return first, second


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid():
        pytest.skip("network namespaces need root")
    hosts = Hosts(tmp_path)
    with contextlib.ExitStack() as stack:
        for name in hosts.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        hosts.ip(0, f"link add cable type veth peer name cable netns {hosts.names[1]}")
        for node, address in enumerate(ADDRESSES):
            for line in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                hosts.ip(node, line)
        yield hosts
        for job in hosts.jobs:
            job.kill()
            job.communicate()


def ending(job):
    error = job.communicate(timeout=PATIENCE)[1]
    return job.returncode, error


def test_a_model_that_is_not_static_trains_on_the_first_node(hosts, tmp_path):
    changes = {"model": {"is_static": False}, "mode": "train_and_eval"}
    toy.run_toy(tmp_path / "one", **changes)
    jobs = [hosts.start(node, **changes) for node in (0, 1)]
    assert list(map(ending, jobs)) == [(0, ""), (0, "")]
    torch.testing.assert_close(*(toy.saved(tmp_path / name, 6)["model"] for name in ("one", "two")))


@pytest.mark.parametrize("how", [{"num_stages": 2}, {"execution_strategy": "weight_streaming", "num_csx": 4}])
def test_two_nodes_give_the_result_of_one(hosts, tmp_path, how):
    changes = {
        "train_input": {"size": 41, "shuffle": True},  # the last batch is too small to split
        "optimizer": {"max_gradient_norm": 0.5},
        "max_steps": 8,
        "checkpoint_steps": 3,
        "mode": "train_and_eval",
    }
    for name in ("one", "two"):  # the nodes go on from a checkpoint
        toy.run_toy(tmp_path / name, **changes | {"max_steps": 1})
    toy.run_toy(tmp_path / "one", **changes)
    jobs = [hosts.start(node, **changes, **how) for node in (0, 1)]
    assert list(map(ending, jobs)) == [(0, ""), (0, "")]
    torch.testing.assert_close(
        toy.saved(tmp_path / "two", 8)["model"], toy.saved(tmp_path / "one", 8)["model"]
    )
    assert toy.saved_steps(tmp_path / "two") == [1, 3, 6, 8]
    assert "on 2 nodes" in (tmp_path / "two/train/run.log").read_text()


def test_it_listens_on_its_own_address_only_and_names_a_killed_node(hosts):
    first, second = hosts.training()
    for name, address in zip(hosts.names, ADDRESSES, strict=True):
        listed = subprocess.check_output(["ip", "netns", "exec", name, "ss", "-Htan"], text=True)
        local = {line.split()[3].rpartition(":")[0] for line in listed.splitlines()}
        assert local - {f"[::ffff:{address}]"} == {address}  # torch connects from an IPv6 socket
    workers = psutil.Process(first.pid).children()
    second.kill()
    code, error = ending(first)
    assert code == 1 and error.startswith("error: Lost node 1 (") and ADDRESSES[1] in error
    assert not any(worker.is_running() for worker in workers)


def test_a_cut_cable_ends_the_job_on_both_sides(hosts):
    jobs = hosts.training()
    hosts.ip(1, "link set cable down")
    for peer, job in zip((1, 0), jobs, strict=True):
        code, error = ending(job)
        assert code == 1 and error.startswith(f"error: Lost node {peer} (") and "nothing has reached" in error


def test_sigterm_on_any_node_saves_and_stops_the_job(hosts, tmp_path):
    first, second = hosts.training()
    second.send_signal(signal.SIGTERM)
    assert (ending(first)[0], ending(second)[0]) == (143, 0)
    assert len(toy.saved_steps(tmp_path / "two")) == 1


def test_nodes_with_different_data_stop_before_they_train_on_it(hosts, tmp_path):
    jobs = [hosts.start(0), hosts.start(1, train_input={"noise": 1})]
    for code, error in map(ending, jobs):
        assert code == 1 and "Node 1 loaded another batch than node 0" in error
    assert toy.saved_steps(tmp_path / "two") == []


def run_on_one_host(folder, count, code=toy.CODE, **changes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        head = f"127.0.0.1:{server.getsockname()[1]}"

    def work(node, coordinator):
        os.environ.update(CSRUN_NODES=str(count), CSRUN_NODE=str(node), CSRUN_HEAD=head)
        toy.run_toy(folder, code, target_device="CSX", codegen=False, **changes)
        coordinator.send("ended")

    with contextlib.closing(Supervisor()) as supervisor:
        for node in range(count):
            supervisor.start(f"node {node}", partial(work, node))
        while count:
            count -= len(list(supervisor.listen()))


def test_three_nodes_wait_for_one_that_compiles_past_the_stall_timeout(tmp_path, monkeypatch):
    build = Compilation.build

    def slowly(self, *args):
        time.sleep(7 if os.environ["CSRUN_NODE"] == "2" else 0)
        build(self, *args)

    monkeypatch.setattr(Compilation, "build", slowly)
    changes = {"train_input": {"batch_size": 6}, "optimizer": {"grad_accum_steps": 2}, "max_steps": 3}
    toy.run_toy(tmp_path / "one", **changes)
    run_on_one_host(tmp_path / "three", 3, num_stages=2, stall_timeout_sec=3, **changes)
    torch.testing.assert_close(*(toy.saved(tmp_path / name, 3)["model"] for name in ("three", "one")))
    assert "on 3 nodes" in (tmp_path / "three/train/run.log").read_text()


def test_a_batch_that_cannot_be_split_is_left_to_the_first_node(tmp_path):
    def build(params):
        model = toy.Model(params)
        model.norm = torch.nn.BatchNorm1d(8)
        return model

    run_on_one_host(tmp_path, 2, replace(toy.CODE, model_fn=build), max_steps=2)
    assert "runs on one system, not 2" in (tmp_path / "train/run.log").read_text()
    assert toy.saved_steps(tmp_path) == [2]

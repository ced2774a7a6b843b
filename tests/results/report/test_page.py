"""The page and the trace of a real pipeline, whose names are hostile."""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from torch import nn

from csrun.errors import UserError
from csrun.model_api.metrics import AccuracyMetric
from csrun.results.model_dir import ModelDir
from csrun.results.report.page import report_on
from csrun.results.run_record import read_run
from csrun.trainer.recipe import UserCode
from tests.browser import browser_tab
from tests.trainer.toy import eval_data, run_toy, train_data

LAYER = "\"'></title></svg><script>alert(1)</script><img src=fetched>"
METRIC = "<script>alert('metric')</script>"
PARTS = ("limits", "rate", "wafer svg", "step .forward", "step .wait", "loss svg", "speed svg", "metrics")


class Hostile(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.layers = nn.ModuleDict({LAYER: nn.Linear(4, 8), "head": nn.Linear(8, 3)})
        self.accuracy = AccuracyMetric(name=METRIC)

    def forward(self, batch):
        logits = self.layers["head"](self.layers[LAYER](batch[0]).tanh())
        self.accuracy(batch[1], logits.argmax(-1))
        return nn.functional.cross_entropy(logits, batch[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, code = tmp_path_factory.mktemp("run") / "<b>&\"model'", UserCode(Hostile, train_data, eval_data)
    settings = {
        "target_device": "CSX",
        "codegen": False,
        "num_stages": 2,
        "train_input": {"micro_batch_size": 2},
        "optimizer": {"max_gradient_norm": 1.0},
    }
    run_toy(folder, code, num_csx=2, **settings)
    run_toy(folder, code, mode="eval", **settings)
    return folder


@pytest.fixture
def copied(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "copy"))


def test_in_a_browser_nothing_runs_nothing_is_fetched_and_every_part_is_seen(trained, tmp_path):
    url = (trained / "report.html").as_uri()
    with browser_tab(tmp_path) as tab:
        tab.open(url)
        for width in (1280, 360):
            tab.set_width(width)
            assert tab.value_of("document.documentElement.scrollWidth") <= width
            for part in PARTS:
                boxes = f"[...document.querySelectorAll('.{part}')].map(part => part.getBoundingClientRect())"
                assert tab.value_of(f"{boxes}.some(box => box.width > 0 && box.height > 20)"), part
        assert tab.value_of("document.querySelectorAll('script, img, h1 b').length") == 0
        text = tab.value_of("document.body.innerText")
        assert all(name in text for name in (LAYER, METRIC, trained.name))
        assert LAYER in tab.value_of("document.querySelector('.wafer rect title').textContent")
        simulated = tab.value_of("document.querySelector('.wafer .share').innerText")
        assert text.count(simulated) == 1
        requests = [event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")]
        assert [request[:5] for request in requests if request != "data:,"] == ["file:"]
        assert tab.heard("Page.javascriptDialogOpening") == tab.heard("Log.entryAdded") == []


def test_the_timeline_follows_each_micro_batch_through_each_system(trained):
    step, rows = read_run(ModelDir(trained), "train").timeline
    assert step == 4
    assert list(rows) == ["stage 0", "stage 0 of system 1", "stage 1", "stage 1 of system 1"]
    for system, micro_batches in {"": [0, 1], " of system 1": [2, 3]}.items():
        first, second = ({span[:2]: span for span in rows[f"stage {n}{system}"]} for n in (0, 1))
        assert [n for kind, n in first if kind == "forward"] == micro_batches
        for n in micro_batches:
            way = [first["forward", n], second["forward", n], second["backward", n], first["backward", n]]
            assert all(before.end <= after.start for before, after in pairwise(way))
    kinds = {name: [span.kind for span in row] for name, row in rows.items()}
    assert kinds["stage 0"][:2] == ["wait for input", "setup"]
    assert kinds["stage 1"][-4:] == ["add up", "finish", "update", "update"]
    assert rows["stage 1"][-2].end < rows["stage 1"][-1].start, "clipping waits for the other stage's norm"
    assert "update" not in kinds["stage 1 of system 1"]


def test_the_trace_has_a_thread_of_slices_without_gaps_for_each_process(trained):
    events = json.loads((trained / "train" / "trace.json").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert len(threads) == 4
    assert f"stage 0: layers.{LAYER}" in threads.values()
    for thread in threads:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == thread]
        assert {"wait", "forward", "backward"} <= {event["name"] for event in slices}
        assert [a["ts"] + a["dur"] for a in slices[:-1]] == pytest.approx([b["ts"] for b in slices[1:]])


def test_csctl_needs_neither_torch_nor_the_compile_dir(copied):
    for path in copied.glob("cs_*"):
        shutil.rmtree(path)
    (copied / "report.html").unlink()
    csctl = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("csctl"), "report", "copy"]
    done = subprocess.run(csctl, cwd=copied.parent, capture_output=True, text=True, check=True)
    assert done.stdout == f"{copied / 'report.html'}\n"
    assert "csrun.results.report" in done.stderr
    assert "torch" not in done.stderr
    assert "On a simulated CS-2" in (copied / "report.html").read_text()


@pytest.mark.parametrize("record", [None, "", "[" * 100_000, '{"version": 2}', '{"version": 1, "mode": 3}'])
def test_with_no_readable_record_the_other_files_tell_the_story(copied, tmp_path, record):
    own = read_run(ModelDir(copied), "train").compiled
    for path in copied.glob("*/last_run.json"):
        path.unlink() if record is None else path.write_text(record)
    page = report_on(str(copied), str(tmp_path / "elsewhere")).read_text()
    assert all(words in page for words in ("What limits training", "Predicted", Path(own.folder).name))
    assert "One step" not in page


def test_a_pipe_in_place_of_a_record_is_not_opened(copied):
    (path := copied / "train" / "last_run.json").unlink()
    os.mkfifo(path)
    assert read_run(ModelDir(copied), "train").outcome == "unknown"


def test_figures_that_do_not_fit_together_give_one_message(copied):
    record = json.loads((path := copied / "train" / "last_run.json").read_text())
    record["compiled"]["plan"]["regions"].pop()
    path.write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"do not fit together.*last_run\.json"):
        report_on(str(copied), None)


def test_the_page_says_why_it_lacks_steps(copied):
    [events] = copied.glob("train/events.*")
    events.write_bytes(events.read_bytes()[:-8] + bytes(8))
    assert f"{events.name} is damaged" in report_on(str(copied), None).read_text()
    record = json.loads((path := copied / "train" / "last_run.json").read_text())
    path.write_text(json.dumps(record | {"summary_dir": "/moved"}))
    assert "/moved holds no logged step" in report_on(str(copied), None).read_text()


def test_the_file_that_cannot_be_written_is_named(copied):
    (trace := copied / "train" / "trace.json").unlink()
    trace.mkdir()
    with pytest.raises(UserError, match=r"Cannot write .*trace\.json: Is a directory\. .*--path"):
        report_on(str(copied), None)


def test_a_compile_alone_shows_its_plan(copied):
    for name in ("train", "eval"):
        shutil.rmtree(copied / name)
    page = report_on(str(copied), None).read_text()
    assert "has not run" in page
    assert "On a simulated CS-2" in page
    assert "Measured" not in page


def test_a_folder_that_is_no_model_dir_is_refused(copied, tmp_path):
    for folder, destination, message in [
        (tmp_path / "absent", None, "absent is not a folder"),
        (copied / "report.html", None, "is not a folder"),
        (tmp_path, None, f"is no model_dir.*Did you mean {copied}"),
        (copied / "train", None, f"is no model_dir.*Did you mean {copied}"),
        (copied, str(copied / "report.html"), "Cannot write .*--path"),
    ]:
        with pytest.raises(UserError, match=message):
            report_on(str(folder), destination)
    assert list(tmp_path.iterdir()) == [copied]

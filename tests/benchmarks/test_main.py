import json
import sys
from xml.etree import ElementTree

import pytest
import yaml

from benchmarks import results, text
from benchmarks.__main__ import main
from benchmarks.data import FASHION_MNIST
from tests.missing import give_up


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["benchmarks", f"--results={tmp_path}", *flags])
        main()
        return capsys.readouterr().out

    return run


def save(name, folder, skipped=None, **rates):
    peak_bytes = {"csrun": 500e6, "eager": 1200e6}
    results.save(results.Result("a machine", rates, peak_bytes, 12.3, -0.07, skipped), name, folder)


def test_the_speed_up_is_the_median_of_the_rounds_ratios_to_the_fastest_stock_peer(bench, tmp_path):
    rates = {"csrun": [120, 300, 200], "eager": [20, 50, 25], "compile": [40, 60, 100], "packed": [240] * 3}
    save("bert_mlm", tmp_path, skipped=0.8, **rates)
    row = (
        "| `bert_mlm` | 200 | 25.0 | 60.0 | **3.00x** (2.00 to 5.00) | 0.83x (0.50 to 1.25) "
        "| 80% | -7% | 12 | 500 / 1,200 |\n"
    )
    assert row in bench("--report-only")
    assert (tmp_path / "table.md").read_text().endswith(row)
    labels = list(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert {"bert_mlm", "3.00x", "torch.compile"} <= set(labels)


def test_a_workload_without_peers_has_no_ratio_and_no_bar(bench, tmp_path):
    save("resnet", tmp_path, csrun=[50])
    save("gpt2_mini", tmp_path, csrun=[30], eager=[20])
    assert "| `resnet` | 50.0 |  |  |  |  |  | -7% |" in bench("--report-only")
    assert "resnet" not in (tmp_path / "speed.svg").read_text()


def test_measuring_one_workload_keeps_the_rows_of_the_others(bench, tmp_path):
    if not FASHION_MNIST.is_dir():
        give_up("needs Debian's dataset-fashion-mnist")
    save("resnet", tmp_path, csrun=[30], eager=[20])
    output = bench("--workloads=fc_mnist", "--peers=eager", "--rounds=2", "--seconds=0.01")
    assert "`resnet`" in output and "`fc_mnist`" in output
    saved = json.loads((tmp_path / "fc_mnist.json").read_text())
    assert {name: len(rounds) for name, rounds in saved["rates"].items()} == {"csrun": 2, "eager": 2}
    assert min(saved["compile_seconds"], *saved["peak_bytes"].values()) > 0


def test_prepare_writes_the_params_and_prints_the_commands(bench, tmp_path):
    cd, csrun, eager, compiled = bench("--workloads=resnet", f"--prepare={tmp_path}").splitlines()
    assert yaml.safe_load((tmp_path / "resnet/params.yaml").read_text())["model"] == {"workload": "resnet"}
    assert cd.startswith(f"cd {tmp_path / 'resnet'} ") and "csrun_wse" in csrun
    assert eager.endswith("resnet eager") and compiled.endswith("resnet compile")


def test_missing_text_is_reported_before_anything_runs(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "FORTUNES", tmp_path / "absent")
    with pytest.raises(SystemExit, match="apt-get install fortunes"):
        bench("--workloads", "gpt2_small", "bert_mlm")


def test_a_report_needs_valid_results(bench, tmp_path):
    with pytest.raises(SystemExit, match="There are no results"):
        bench("--report-only")
    (tmp_path / "resnet.json").write_text("{")
    with pytest.raises(SystemExit, match=r"resnet\.json is not a benchmark result"):
        bench("--report-only")


@pytest.mark.parametrize("flag", ["--rounds=0", "--seconds=nan", "--workloads=bert", "--peers=ddp"])
def test_a_bad_flag_is_named(bench, capsys, flag):
    with pytest.raises(SystemExit):
        bench(flag)
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]

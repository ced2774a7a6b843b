import pytest

from csrun.launch.csctl.metrics import progress_in
from tests.launch.prometheus import LINE
from tests.trainer.toy import run_toy, scalars


@pytest.mark.parametrize("has_terminal", [False, True])
def test_a_runs_output_gives_the_figures_of_its_events(tmp_path, monkeypatch, capsys, has_terminal):
    monkeypatch.setattr("sys.stdout.isatty", lambda: has_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    run_toy(tmp_path)
    found, events = progress_in(capsys.readouterr().out.encode()), scalars(tmp_path / "train")
    assert (found.mode, found.step) == ("train", 6)
    assert found.loss == pytest.approx(events["loss"][6], abs=1e-5)
    assert found.throughput == pytest.approx(events["local_samples_per_sec"][6], abs=0.01)
    assert found.average_throughput == pytest.approx(events["avg_samples_per_sec"][6], abs=0.01)
    run_toy(tmp_path, mode="eval")
    found = progress_in(capsys.readouterr().out.encode())
    assert (found.mode, found.step) == ("eval", 3)


def test_a_line_counts_only_once_it_is_whole():
    first, second = (LINE.format("Train", step, "1.00000").encode() for step in (1, 22))
    assert progress_in(b"\xff" + first[:-1]) is None
    assert {progress_in(first + b"\r\n" + second[:end]).step for end in range(len(second))} == {1}

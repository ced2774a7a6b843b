from tests.training.toy import run_toy, saved_steps


def test_a_log_on_a_full_disk_costs_one_warning(tmp_path, capsys):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/run.log").symlink_to("/dev/full")
    run_toy(tmp_path)
    printed = capsys.readouterr()
    assert (printed.out.count("run.log: No space left on device"), printed.err) == (1, "")
    assert saved_steps(tmp_path) == [6]

import sys

from benchmarks.processes import run_together


def test_the_peak_counts_the_memory_of_a_commands_children(tmp_path):
    child = "import time; held = b'x' * 100_000_000; time.sleep(2)"
    finished = run_together([["sh", "-c", '"$@"; echo done', "sh", sys.executable, "-c", child]], tmp_path)
    assert finished.stdout == "done\n"
    assert 100e6 < finished.peak_anonymous_bytes <= finished.peak_bytes < 150e6

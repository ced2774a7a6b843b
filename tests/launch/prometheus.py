"""The real promtool, and the samples in what `csctl metrics` prints."""

import json
import os
import re
import shutil
import subprocess

from tests.launch.clusters.sandbox import STORE, wait_for_install
from tests.missing import give_up

LINE = "2026-01-02 03:04:05,678 INFO:   | {} Device=CSX, Step={}, Loss={}, Rate=20.50 samples/sec, "
LINE += "GlobalRate=10.25 samples/sec"


def printing(*lines):
    """A command that prints these, and runs on."""
    return ("sh", "-c", 'printf "%s\\n" "$@"; exec sleep 600', "sh", *lines)


def promtool(*words, **options):
    wait_for_install()
    if not (program := shutil.which("promtool", path=f"{STORE}/prometheus/usr/bin:{os.environ['PATH']}")):
        give_up("run tests/launch/clusters/install.sh")
    result = subprocess.run([program, *words], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


class Scrape:
    def __init__(self, text):
        promtool("check", "metrics", input=text)
        lines = [line for line in text.split("\n") if line and line[0] != "#"]
        self.series = dict(line.rsplit(" ", 1) for line in lines)
        assert len(self.series) == len(lines)

    def labels(self, name):
        return [_labels(each) for each in self.series if each.partition("{")[0] == name]

    def values(self, name, **labels):
        return [
            float(value)
            for each, value in self.series.items()
            if each.partition("{")[0] == name and labels.items() <= _labels(each).items()
        ]

    def phases(self):
        counts = zip(self.labels("csrun_jobs"), self.values("csrun_jobs"), strict=True)
        return {labels["phase"]: count for labels, count in counts if count}


def scrape(site):
    return Scrape(site.output("csctl", "metrics"))


def _labels(series):
    pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', series)
    return {key: json.loads(value, strict=False) for key, value in pairs}

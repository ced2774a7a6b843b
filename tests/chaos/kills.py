"""Kills jobs at random moments, and checks that each goes on to the very result of an unbroken run.

One trial is one training run: several kills, after each of which the job restarts itself or is given again.
The seed fixes the victims and the moments. Where exactly a kill lands also depends on the machine.
"""

import argparse
import contextlib
import json
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.console import Console
from rich.table import Table

from csrun.checkpoint import load
from tests.chaos.jobs import CHECKPOINT_STEPS, SETUPS, Folder

VICTIMS = ("launcher", "coordinator", "stage", "input worker")
WORKERS = VICTIMS[2:]
MOMENTS = ("start", "compile", "step", "save")
KILLS_PER_TRIAL = 5
STEPS_PER_KILL = 4 * CHECKPOINT_STEPS


class Kill(NamedTuple):
    victim: str
    moment: str


@dataclass
class Trial:
    setup: str
    runtime: str
    restarts: bool
    kills: list[Kill]
    seed: int = 0
    landed: list[Kill] = field(default_factory=list)  # with the moment that each was seen to strike in
    longest_outliving: float = 0.0

    def run(self, path, unbroken):
        self._random = random.Random(self.seed)
        settings = {"max_steps": unbroken.params["runconfig"]["max_steps"], "save_initial_checkpoint": True}
        self._folder = folder = Folder(path, self.setup, self.runtime, **settings)
        folder.configure(max_restarts=len(self.kills) * self.restarts)
        folder.copy_compiles(unbroken)
        self._unbroken, self._kept = unbroken, {}
        waiting = list(self.kills)
        while self._run_job(waiting):
            pass
        assert self._kept == self._unbroken.contents(), "Checkpoints are missing."
        assert not folder.drafts(), f"Drafts are left: {folder.drafts()}"

    def _run_job(self, waiting):
        """Return whether it was killed."""
        if waiting and waiting[0].moment == "compile":  # so that there is one to strike
            for compiled in self._folder.model_dir.glob("cs_*"):
                shutil.rmtree(compiled)
        with self._folder.start() as job:
            fatal = None
            while waiting and not fatal and (kill := self._strike(job, waiting.pop(0))):
                self.landed.append(kill)
                if self.restarts and kill.victim in WORKERS:
                    assert job.prints("was killed by SIGKILL"), job.output[-3000:]
                else:
                    fatal = kill
            job.finish()
            self.longest_outliving = max(self.longest_outliving, job.assert_nothing_outlives())
        self._check_ending(job, fatal)
        self._check_checkpoints(job)
        return bool(fatal)

    def _strike(self, job, kill):
        """The coordinator is held still meanwhile, so that the drafts on the disk tell what it was doing."""
        self._old_drafts, self._mark = self._folder.drafts(), len(job.output)
        for coordinator in job.wait_until(lambda: job.find("coordinator"), interval=0.05):
            self._await(job, kill)
            while job.launcher.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess), _held(coordinator):
                    if victims := job.find(kill.victim):
                        moment = self._moment(job)
                        job.note_segments()
                        self._random.choice(victims).kill()
                        return Kill(kill.victim, moment)
                time.sleep(0.05)
        return None

    def _await(self, job, kill):
        is_worker, longest_pause = kill.victim in WORKERS, 0.005

        def is_compiling():  # workers live only through the compile for the second shape of batch
            has_begun = not is_worker or "Compiling for another" in job.output[self._mark :]
            return has_begun and self._has_new("building")

        if kill.moment == "start" and is_worker:
            job.prints("Compiling for|Reusing the cached")
        elif kill.moment == "start":
            longest_pause = 2
        elif kill.moment == "compile":
            job.prints("Compiling for|Reusing the cached")
            job.wait_until(lambda: is_compiling() or self._steps_since(job) > 2 * CHECKPOINT_STEPS, 0.001)
            longest_pause = 1.5 if self._folder.params["runconfig"]["codegen"] else 0.005
        else:
            steps = self._random.randint(1, 2 * CHECKPOINT_STEPS)
            job.wait_until(lambda: self._steps_since(job) >= steps)
            if kill.moment == "save":
                job.wait_until(lambda: self._has_new("saving"), interval=0.001)
        time.sleep(self._random.uniform(0, longest_pause))

    def _has_new(self, kind):
        return self._folder.drafts([kind]) - self._old_drafts

    def _steps_since(self, job):
        return job.output.count("Step=", self._mark)

    def _moment(self, job):
        if self._has_new("saving"):
            return "save"
        if self._has_new("building"):
            return "compile"
        return "step" if self._steps_since(job) else "start"

    def _check_ending(self, job, fatal):
        if not fatal:
            job.assert_succeeded()
        elif fatal.victim in WORKERS:
            message = job.message()
            assert message.lower().startswith(fatal.victim) and "SIGKILL" in message, message
        else:
            assert (
                job.status == {"launcher": -signal.SIGKILL, "coordinator": 128 + signal.SIGKILL}[fatal.victim]
            )
        phases = Counter(record["phase"] for record in self._folder.jobs())
        assert phases.keys() <= {"FAILED", "SUCCEEDED"} and phases["SUCCEEDED"] == (not fatal), phases

    def _check_checkpoints(self, job):
        found = self._folder.contents()
        assert {*self._kept, *job.saved()} <= found.keys(), "A checkpoint was lost."
        if found and not self._kept and _choices(self._folder) != _choices(self._unbroken):
            self._run_unbroken_on_own_plan()
        expected = self._unbroken.contents()
        differing = [name for name in found if found[name] != expected.get(name)]
        assert not differing, f"These differ from the unbroken run's: {differing}"
        self._kept = found

    def _run_unbroken_on_own_plan(self):
        """A compile that was begun afresh has chosen other kernels. The checkpoint of step 0 names them."""
        path, runconfig = self._folder.path, self._folder.params["runconfig"]
        self._unbroken = Folder(path.with_name(f"{path.name} unbroken"), self.setup, **runconfig)
        self._unbroken.model_dir.mkdir()
        shutil.copy(self._folder.checkpoints()[0], self._unbroken.model_dir)
        self._unbroken.run().assert_succeeded()


def _choices(folder):
    plan = json.loads(load(folder.checkpoints()[0])["csrun"]["plan"]["plan"])
    return plan["kernels"], [(stage["num_regions"], stage["threads"]) for stage in plan["stages"]]


@contextlib.contextmanager
def _held(process):
    process.suspend()
    try:
        while process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING):
            time.sleep(0.001)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def run_unbroken(path, setup, kills):
    folder = Folder(path, setup, max_steps=STEPS_PER_KILL * (kills + 1), save_initial_checkpoint=True)
    folder.run().assert_succeeded()
    return folder


def plan_trials(seed, kills):
    """Victims and moments are dealt like cards, so that every pair of them comes up."""
    chance, pairs, trials = random.Random(seed), [Kill(v, m) for v in VICTIMS for m in MOMENTS], []
    deck = [kill for _ in range(0, kills, len(pairs)) for kill in chance.sample(pairs, len(pairs))][:kills]
    *plain, generated = SETUPS
    for number, start in enumerate(range(0, kills, KILLS_PER_TRIAL)):
        setup = generated if number % 10 == 6 + number // 10 % 2 else plain[number % len(plain)]  # it is slow
        runtime, hand = chance.choice(["auto", "host"]), deck[start : start + KILLS_PER_TRIAL]
        if number % 2:  # a job that restarts itself does not compile again
            hand.sort(key=lambda kill: kill.moment != "compile")
        trials.append(Trial(setup, runtime, bool(number % 2), hand, chance.getrandbits(32)))
    return trials


def show_counts(trials):
    landed = Counter(kill for trial in trials for kill in trial.landed)
    table = Table("Killed", *(f"in a {moment}" for moment in MOMENTS), "all", box=None)
    for victim in VICTIMS:
        counts = [landed[victim, moment] for moment in MOMENTS]
        table.add_row(victim, *map(str, [*counts, sum(counts)]))
    Console().print(table)
    print("By setup:", dict(Counter(trial.setup for trial in trials for _ in trial.landed)))
    survived = sum(trial.restarts and kill.victim in WORKERS for trial in trials for kill in trial.landed)
    print(f"{survived} kills were survived through max_restarts; after the others the job was given again.")
    print(f"No process outlived its launcher by over {max(t.longest_outliving for t in trials):.2f} s.")


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=2, help="how many trials run at once")
    flags = parser.parse_args()
    trials, root = plan_trials(flags.seed, flags.kills), Path(tempfile.mkdtemp(prefix="chaos-")).resolve()

    def passes(number):
        trial, fault = trials[number], ""
        try:
            trial.run(root / f"trial {number}", unbroken[trial.setup])
        except Exception:
            fault = f" FAILED\n{traceback.format_exc()}"
        kills = ", ".join(f"{victim} in a {moment}" for victim, moment in trial.landed)
        print(f"Trial {number} ({trial.setup}{', restarts' * trial.restarts}): {kills}.{fault}", flush=True)
        return not fault

    with ThreadPoolExecutor(flags.jobs) as pool:
        setups = list(dict.fromkeys(trial.setup for trial in trials))
        runs = pool.map(lambda setup: run_unbroken(root / setup, setup, KILLS_PER_TRIAL), setups)
        unbroken = dict(zip(setups, runs, strict=True))
        failures = list(pool.map(passes, range(len(trials)))).count(False)
    show_counts(trials)
    landed = sum(len(trial.landed) for trial in trials)
    if failures or landed < flags.kills:
        sys.exit(f"{failures} trial(s) failed, and {landed} of {flags.kills} kills landed. See {root}.")
    print(f"All {len(trials)} runs, with {landed} kills, ended bit for bit as the unbroken ones.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()

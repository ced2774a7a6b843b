"""The short form of `make chaos`."""

from tests.chaos import faults
from tests.chaos.kills import MOMENTS, VICTIMS, Kill, Trial, plan_trials, run_unbroken


def test_a_run_with_every_kind_of_process_killed_ends_as_an_unbroken_one(tmp_path):
    kills = [
        Kill("launcher", "compile"),
        Kill("stage", "step"),
        Kill("coordinator", "save"),
        Kill("input worker", "save"),
    ]
    trial = Trial("pipeline", "auto", restarts=True, kills=kills)
    trial.run(tmp_path / "killed", run_unbroken(tmp_path / "unbroken", "pipeline", len(kills)))
    assert [kill.victim for kill in trial.landed] == [kill.victim for kill in kills]


def test_the_seed_fixes_the_trials_and_they_cover_every_pair():
    trials = plan_trials(3, 18)
    assert trials == plan_trials(3, 18) != plan_trials(4, 18)
    kills = [kill for trial in trials for kill in trial.kills]
    assert (len(kills), len(set(kills))) == (18, len(VICTIMS) * len(MOMENTS))


def test_a_pipeline_trains_with_a_full_dev_shm(tmp_path):
    faults.test_a_full_dev_shm_does_not_matter(tmp_path, "pipeline")

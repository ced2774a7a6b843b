from pathlib import Path
from typing import Literal

import pytest
from pydantic import PositiveInt, ValidationError

from csrun.errors import UserError
from csrun.user_input.validation import Section, validate


class Run(Section):
    max_steps: PositiveInt = 1
    num_stages: PositiveInt | Literal["auto"] = "auto"


class Phase(Section):
    rate: float


class Params(Section):
    run: Run = Run()
    schedule: float | list[Phase] = 0.1
    folder: Path = Path()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"run": {"max_step": 1}}, "p.yaml: run.max_step is not a known key. Did you mean max_steps?"),
        ({"folder": 1e-3}, "folder is 0.001, but it should be a path (put it in quotes)."),
        ({"Run": {}}, "Did you mean run?"),
        ({"zzz": 1}, "The keys here are: run, schedule, folder."),
        ({"run": {"max_steps": 0}}, "run.max_steps is 0, but it should be greater than 0."),
        ({"run": {"max_steps": True}}, "run.max_steps is true, but it should be a number."),
        ({"run": {"num_stages": "x"}}, "run.num_stages is 'x', but it should be a valid integer, or 'auto'."),
        ({"run": 3}, "run is 3, but it should be a group of"),
        ({"schedule": [{"rate": 1}, {}]}, "schedule[1].rate is missing."),
        ({"schedule": [{"rte": 1}]}, "schedule[0].rte is not a known key. Did you mean rate?"),
    ],
)
def test_a_fault_gives_the_key_the_value_and_the_rule(data, message):
    with pytest.raises(UserError) as error:
        validate(Params, data, "p.yaml")
    assert message in str(error.value)


def test_an_empty_heading_takes_the_defaults():
    assert validate(Params, {"run": None}, "p.yaml") == Params()


def test_sections_are_frozen():
    with pytest.raises(ValidationError):
        Run().max_steps = 2

import pytest

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser


@pytest.fixture
def parser():
    parser = FlagParser(prog="run.py")
    parser.add_argument("--max_steps", type=int)
    parser.add_argument("-m", "--model-dir")
    parser.add_argument("--dry-run", action="store_true")
    return parser


@pytest.mark.parametrize(
    "line", ["--max_steps 3", "--max-steps=3", "\u2013max_steps 3", "\u2014max\u2011steps=3", "-max_steps 3"]
)
def test_spellings(parser, line):
    assert parser.parse_args(line.split()).max_steps == 3


def test_values_are_untouched(parser):
    assert parser.parse_args(["--model_dir=a_b\u2013c=--d"]).model_dir == "a_b\u2013c=--d"
    assert parser.parse_args(["--max_steps", "-1"]).max_steps == -1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max_step 3", "Unknown flag --max_step. Did you mean --max_steps"),
        ("-max_stps 3", "Did you mean --max_steps"),
        ("--dry", "Unknown flag --dry"),
        ("--max_steps x", "--max_steps: invalid int value: 'x'"),
        ("--max_steps", "--max_steps: expected one argument"),
        ("stray", "Unexpected argument 'stray'"),
    ],
)
def test_mistakes(parser, line, message):
    with pytest.raises(UserError, match=message):
        parser.parse_args(line.split())


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_command_is_kept_as_typed(parser, separator):
    command = ["python", "--max-steps", "\u2013h", "--", "-h"]
    flags, rest = parser.parse_before_command(["--dry_run", "--model_dir", "python", *separator, *command])
    assert (flags.dry_run, flags.model_dir, flags.max_steps, rest) == (True, "python", None, command)

import argparse
import runpy
import textwrap

import pytest
import yaml

from modelzoo.common.pytorch.run_utils import run
from tests.trainer import toy


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "model/configs").mkdir(parents=True)
    (tmp_path / "model/configs/params.yaml").write_text(yaml.safe_dump(toy.PARAMS))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "model"


@pytest.mark.parametrize(
    "script",
    [
        "run(Model, train_data, eval_data, lambda params: params['runconfig'].update(num_steps=2))",
        "run(Model, train_data, None, lambda p: {**p, 'runconfig': {**p['runconfig'], 'num_steps': 2}})",
        "p = get_params_from_args(); p['runconfig']['num_steps'] = 2; main(p, Model, train_data)",
    ],
)
def test_each_form_of_run_py_finds_the_params_beside_it(folder, tmp_path, monkeypatch, script):
    imports = """
        from modelzoo.common.pytorch.run_utils import main, run
        from modelzoo.common.run_utils.cli_pytorch import get_params_from_args
        from tests.trainer.toy import Model, eval_data, train_data
    """
    (folder / "run.py").write_text(textwrap.dedent(imports) + script)
    monkeypatch.setattr("sys.argv", ["run.py"])
    runpy.run_path(str(folder / "run.py"))
    assert toy.saved_steps(tmp_path / "model_dir") == [2]


def test_the_users_own_flag_reaches_the_model(folder, tmp_path, monkeypatch):
    def parsers():
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--width", type=int)
        return [parser]

    def build(params):
        return toy.Model({"model": {**params["model"], "width": params["runconfig"]["width"]}})

    monkeypatch.setattr("sys.argv", ["run.py", "-p", str(folder / "configs/params.yaml"), "--width", "5"])
    run(build, toy.train_data, extra_args_parser_fn=parsers)
    assert toy.saved(tmp_path / "model_dir", 6)["model"]["norm.weight"].shape == (5,)


def test_a_mistake_is_one_line_and_exit_code_1(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["run.py", "--modle_dir", "x"])
    with pytest.raises(SystemExit) as ending:
        run(toy.Model)
    assert ending.value.code == 1
    assert capsys.readouterr().err == "error: Unknown flag --modle_dir. Did you mean --model_dir?\n"

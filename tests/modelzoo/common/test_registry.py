import ast
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from csrun.errors import UserError
from modelzoo.common.discovery import KINDS, PATHS_VARIABLE, ZOO_MODULES
from modelzoo.common.parts import create_loss, create_processor
from modelzoo.common.registry_cli import main
from modelzoo.fc_mnist.pytorch import model as fc_mnist
from tests.end_to_end.model_folder import ROOT

ZOO_FOLDER = Path(fc_mnist.__file__).parent


def write(path, decorator, first_lines=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    head = "from modelzoo.common.registry import registry"
    path.write_text(f"{head}\n{first_lines}\n@registry.{decorator}\nclass Mine:\n    names = globals()\n")


def test_the_table_of_the_zoo_matches_its_decorators(registry):
    root = ZOO_FOLDER.parents[2]
    for file in root.glob("modelzoo/**/*.py"):
        if "\n@registry.register_" in file.read_text():
            importlib.import_module(".".join(file.relative_to(root).with_suffix("").parts))
    registered = {
        kind: {name: entry.value.__module__ for name, entry in entries.items()}
        for kind, entries in registry._zoo.items()
        if entries
    }
    assert registered == ZOO_MODULES, "Update ZOO_MODULES in modelzoo/common/discovery.py."


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_path_is_searched_and_scripts_in_it_are_not_run(registry, tmp_path, kind):
    write(tmp_path / "my things/v1.2/any-name.py", "register_datasetprocessor('Mine')")
    write(tmp_path / ".hidden/old.py", "register_datasetprocessor('Mine')")
    (tmp_path / "script.py").write_text("raise SystemExit(1)")
    registry.register_paths(kind, tmp_path)
    assert {"Mine", "GptHDF5DataProcessor"} <= set(registry.list_datasetprocessor())


def test_a_file_that_a_user_adds_to_the_zoo_is_found(tmp_path):
    shutil.copytree(ROOT / "modelzoo", tmp_path / "modelzoo", ignore=shutil.ignore_patterns("data"))
    write(tmp_path / "modelzoo/losses/mine.py", 'register_loss("Mine")')
    command = [sys.executable, "-m", "modelzoo.common.registry_cli", "--list_losses"]
    assert "'Mine'" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_each_folder_imports_its_own_neighbours(registry, tmp_path, monkeypatch):
    for name, line in [
        ("a", "from config import X"),
        ("b", "from config import X"),
        ("c", "from .config import X"),
    ]:
        write(tmp_path / name / "model.py", f"register_model('{name}')", line)
        (tmp_path / name / "config.py").write_text(f"X = '{name}'")
    monkeypatch.setenv(PATHS_VARIABLE, str(tmp_path))
    before = list(sys.path), sys.modules.get("config")
    assert [registry.get_model_class(name).names["X"] for name in "abc"] == list("abc")
    assert (sys.path, sys.modules.get("config")) == before


def test_the_files_of_a_folder_share_a_neighbour(registry, tmp_path):
    (tmp_path / "shared.py").write_text("X = object()")
    for name in "ab":
        write(tmp_path / f"{name}.py", f"register_loss('{name}')", "from shared import X")
    registry.register_paths("loss_path", tmp_path)
    assert registry.get_loss_class("a").names["X"] is registry.get_loss_class("b").names["X"]


def test_a_copied_folder_wins_over_the_zoo_but_two_copies_clash(registry, tmp_path):
    for name in ("one", "two"):
        shutil.copytree(ZOO_FOLDER, tmp_path / name, ignore=shutil.ignore_patterns("data", "model_dir"))
    assert registry.get_run_path("fc_mnist") == str(ZOO_FOLDER)
    registry.register_paths("model_path", tmp_path / "one")
    assert registry.get_run_path("fc_mnist") == str(tmp_path / "one")
    assert registry.get_config_class("fc_mnist") is not fc_mnist.MNISTConfig
    registry.register_paths("model_path", tmp_path / "two")
    with pytest.raises(UserError, match=r"fc_mnist is registered twice: .*one/model.py and .*two/model.py"):
        registry.list_models()


@pytest.mark.parametrize(
    ("line", "message"),
    [("import nothing_such", "line 2: ModuleNotFoundError"), ("def (", "SyntaxError"), ("exit()", "line 2")],
)
def test_a_broken_file_is_named_in_every_query(registry, tmp_path, line, message):
    write(tmp_path / "loss.py", "register_loss('Mine')", line)
    registry.register_paths("loss_path", tmp_path)
    for _ in range(2):
        with pytest.raises(UserError, match=f"cannot import {tmp_path}/loss.py.*{message}"):
            registry.list_loss()


def test_mistakes_in_a_call_are_explained(registry, tmp_path):
    with pytest.raises(UserError, match="Did you mean loss_path"):
        registry.register_paths("loss_paths", tmp_path)
    with pytest.raises(UserError, match="nowhere is not a folder"):
        registry.register_paths("loss_path", tmp_path / "nowhere")
    with pytest.raises(UserError, match="Did you mean fc_mnist"):
        registry.get_model_class("mnist")
    with pytest.raises(UserError, match="needs a name"):
        registry.register_loss(int)


def test_parts_get_only_what_they_name(registry):
    registry.register_datasetprocessor("Plain")(lambda params: params)
    registry.register_datasetprocessor("Curious")(lambda params, section, size=0: (section, size))
    registry.register_loss("Weighted")(lambda weight, power=2, **others: (weight, power, others))
    params = {"a": {"data_processor": "plain"}, "b": {"x": 1}, "model": {"weight": 3, "width": 8}}
    assert create_processor(params, "a", size=5) is params["a"]
    assert create_processor(params, "b", "Curious", size=5, other=1) == ("b", 5)
    assert create_loss("Weighted", params) == (3, 2, {})
    with pytest.raises(UserError, match=r"model\.weight is missing"):
        create_loss("Weighted", {})


def test_the_command_lists_and_describes(registry, capsys):
    main(["--list_models", "--list-losses", "--list_datasetprocessor"])
    models, losses, processors = map(ast.literal_eval, capsys.readouterr().out.splitlines())
    assert models == sorted(models)
    assert {"bert", "fc_mnist", "gpt2", "gpt3", "t5"} <= set(models)
    assert "GPTLMHeadModelLoss" in losses
    for name in models:
        assert set(registry.list_datasetprocessor(name)) <= set(processors)
        assert Path(registry.get_run_path(name), "run.py").is_file()

    main(["--model", "fc_mnist"])
    assert capsys.readouterr().out.splitlines() == [
        "Model: fc_mnist",
        f"\tclass: {fc_mnist.MNISTModel}",
        "\tdataset processor: []",
        "\tdataset: []",
        f"\tRun Path: {ZOO_FOLDER}",
    ]
    with pytest.raises(SystemExit, match="error: No model is registered as gtp2"):
        main(["--model", "gtp2"])

import copy
import pickle
from typing import Annotated

import pytest
import yaml
from pydantic import Field

from csrun.config.runconfig import RunConfig
from csrun.config.schema import check_params
from csrun.errors import UserError
from modelzoo.common.config import ByProcessor, InputSection, ModelSection, Section
from modelzoo.common.pytorch import cbtorch
from modelzoo.fc_mnist.pytorch.config import MNISTConfig, ModelConfig
from modelzoo.fc_mnist.pytorch.model import MNISTModel


class Rows(InputSection):
    rows: int = Field(3, gt=0)


class Config(Section):
    model: ModelSection = ModelSection()
    train_input: Annotated[InputSection | None, ByProcessor("Typed")] = None


def check(config_class, runconfig=(), **sections):
    return check_params(
        {**sections, "runconfig": {"mode": "eval", "params": "p.yaml", **dict(runconfig)}}, config_class
    )


@pytest.fixture(autouse=True)
def _processors(registry):
    registry.register_datasetprocessor("Typed")(type("Typed", (), {"config_class": Rows}))
    registry.register_datasetprocessor("Open")(type("Open", (), {}))


def test_idle_keys_are_kept_and_listed_once():
    checked = check(Config, model={"use_bfloat16": True}, train_input={"batch_size": 2, "buckets": [8]})
    assert checked.ignored_keys == ["model.use_bfloat16", "train_input.buckets"]
    assert checked.params["model"] == {"use_bfloat16": True, "mixed_precision": False}
    assert checked.params["train_input"]["rows"] == 3


def test_a_processor_without_a_config_class_gets_its_section_as_it_is():
    section = {"data_processor": "Open", "buckets": [8], "anything": {"a": 1}}
    checked = check(Config, train_input=section)
    assert (checked.params["train_input"], checked.ignored_keys) == (section, [])


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"rows": 0}, "p.yaml: train_input.rows is 0, but it should be greater than 0"),
        ({"row": 1}, "train_input.row is not a known key. Did you mean rows"),
        ({"data_processor": "Typd"}, "train_input.data_processor is 'Typd': No data .* Did you mean Typed"),
        ({"data_processor": [1]}, "train_input.data_processor is .1., but it should be a valid string"),
    ],
)
def test_a_processors_keys_are_checked(section, message):
    with pytest.raises(UserError, match=message):
        check(Config, train_input={"batch_size": 2, **section})


def test_a_zoo_model_takes_the_keys_and_sections_that_a_derived_class_adds(tmp_path):
    class Model(ModelConfig):
        note: str = "none"

    class Run(RunConfig):
        owner: str
        log_steps: int = 7

    class Extended(MNISTConfig):
        model: Model
        runconfig: Run
        tracking: dict[str, int] = Field(default_factory=dict)

    checked = check(Extended, {"owner": "me"}, model={"hidden_sizes": [4]}, tracking={"every": "5"})
    params = checked.params
    assert (params["runconfig"]["owner"], params["tracking"]) == ("me", {"every": 5})
    assert checked.config.runconfig.log_steps == 7
    assert MNISTModel(copy.deepcopy(params)).model.last_layer.in_features == 4

    cbtorch.save(params, tmp_path / "p.mdl")
    copies = [cbtorch.load(tmp_path / "p.mdl"), pickle.loads(pickle.dumps(params))]
    assert [*copies, yaml.safe_load(yaml.safe_dump(params))] == [params] * 3
    with pytest.raises(UserError, match="note is not a known key"):
        MNISTModel({"model": dict(params["model"])})


def test_the_fallback_turns_faults_into_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("CONFIG_CLASS_VALIDATION_FALLBACK", "1")
    params = check(MNISTConfig, model={"hidden_sizes": [4], "odd": 1}).params
    assert "p.yaml: model.odd is not a known key" in caplog.text
    assert MNISTModel(params).model.last_layer.in_features == 4


def test_the_hardware_settings_of_a_2_1_fc_mnist_file_are_idle():
    checked = check(
        MNISTConfig,
        {"max_wgt_servers": 24},
        model={"depth": 1, "hidden_size": 4},
        train_input={"batch_size": 4, "to_float16": True, "micro_batch_size": {"explore": {"min": 2}}},
        csconfig={"use_cbfloat16": False},
    )
    assert checked.ignored_keys == ["runconfig.max_wgt_servers", "train_input.to_float16", "csconfig"]
    assert checked.config.train_input.micro_batch_size == "explore"

from dataclasses import dataclass, field

import pytest

from csrun.config.schema import check_params
from csrun.errors import UserError
from modelzoo.common.dataclass_sections import as_section
from modelzoo.compat.dataclass_config import (
    BaseConfig,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    RunConfig,
    SparsityConfig,
    config_field,
    required,
)


def is_rate(value):
    """Between 0 and 1."""
    return 0 <= value < 1


@dataclass
class Head(BaseConfig):
    size: int = 2


@dataclass
class Model(ModelConfig):
    width: int = config_field(constraint=lambda width: width % 8 == 0)
    dropout: float = config_field(0.1, is_rate)
    inner: int | None = None
    heads: list[Head] = field(default_factory=list)

    def __post_init__(self):
        super().__post_init__()
        self.inner = self.inner or 4 * self.width

    def validate(self):
        super().validate()
        assert self.inner >= self.width, "inner should not be below width"


@dataclass
class Run(RunConfig):
    owner: str = "nobody"


@dataclass
class Config(BaseConfig):
    train_input: DataConfig = required
    eval_input: DataConfig | None = None
    model: Model = required
    sparsity: SparsityConfig | None = None
    optimizer: OptimizerConfig = required
    runconfig: Run = required

    def __post_init__(self):
        super().__post_init__()
        if self.runconfig.max_steps > 100:
            raise ValueError("at most 100 steps")


def params(**changes):
    sections = {
        "train_input": {"anything": 1},
        "model": {"width": 8, "heads": [{"size": 3}], "fp16_type": "bfloat16"},
        "optimizer": {"optimizer_type": "adamw", "learning_rate": 0.1, "weight_decay_rate": 0.2},
        "runconfig": {"max_steps": 5, "owner": "me", "num_wgt_servers": 2},
    }
    return {name: body | changes.get(name, {}) for name, body in sections.items()}


def test_the_model_gets_dicts_with_the_defaults_and_what_post_init_sets():
    checked = check_params(params(), as_section(Config))
    assert checked.params["model"] == params()["model"] | {
        "dropout": 0.1,
        "inner": 32,
        "mixed_precision": False,
    }
    assert checked.params["optimizer"] == params()["optimizer"]
    assert (checked.params["runconfig"]["owner"], checked.config.optimizer.weight_decay) == ("me", 0.2)
    assert checked.ignored_keys == ["runconfig.num_wgt_servers", "model.fp16_type"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"width": 9}}, "model.width is 9: it breaks the constraint .*width % 8 == 0"),
        ({"model": {"dropout": 2}}, r"model.dropout is 2: .* is_rate \(Between 0 and 1\)"),
        ({"model": {"width": "wide"}}, "model.width is 'wide', but it should be a valid integer"),
        ({"model": {"widht": 8}}, "Did you mean width"),
        ({"model": {"heads": [{"size": "x"}]}}, r"model.heads\[0\].size is 'x'"),
        ({"model": {"inner": 1}}, "model: inner should not be below width"),
        ({"optimizer": {"betas": [2, 2]}}, r"optimizer.betas\[0\] is 2"),
        ({"runconfig": {"max_steps": 500}}, "at most 100 steps"),
    ],
)
def test_a_fault_gives_the_file_the_key_the_value_and_the_rule(changes, message):
    given = params(**changes)
    given["runconfig"]["params"] = "p.yaml"
    with pytest.raises(UserError, match=f"(?s)^p.yaml:.*{message}"):
        check_params(given, as_section(Config))


def test_the_classes_also_work_by_themselves():
    config = Config(**params())
    config.validate()
    assert (config.model.inner, config.runconfig.owner) == (32, "me")
    with pytest.raises(ValueError, match=r"model\.width is 9"):
        Config(**params(model={"width": 9})).validate()
    with pytest.raises(ValueError, match="train_input is missing"):
        Config(**{**params(), "train_input": required}).validate()

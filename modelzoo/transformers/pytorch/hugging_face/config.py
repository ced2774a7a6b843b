"""The keys of params.yaml that belong to this model. Any other key in these sections is an error."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from csrun.user_input.section import spelled
from modelzoo.common.config import ByProcessor, InputSection, ModelSection, Section
from modelzoo.transformers.pytorch.key_types import Rate
from modelzoo.transformers.spelling import any_case

PROCESSORS = ("HuggingFaceDataProcessor", "HuggingFaceIterableDataProcessor")

TaskName = Literal["causal_lm", "masked_lm", "sequence_classification", "seq2seq"]


class Lora(Section):
    r: PositiveInt = Field(8, description="The rank of each update")
    lora_alpha: PositiveFloat | None = spelled(
        "lora_alpha", "alpha", description="An update is scaled by this over `r`. If unset, twice `r`"
    )
    lora_dropout: Rate | None = spelled("lora_dropout", "dropout", description="On an update's input")
    target_modules: str | list[str] = Field(
        "all-linear", description="The layers to adapt: their last names, or as in `peft`"
    )
    modules_to_save: list[str] = Field([], description="Layers to train in full. New layers always are")


class ModelConfig(ModelSection):
    name: str = Field("hugging_face", description="The model's name")
    pretrained: str = Field(description="The model's name on the Hugging Face hub, or its folder")
    task: Annotated[TaskName, any_case()] = Field(description="What to train it for")
    lora: Lora | None = Field(None, description="Train only low-rank updates. `{}` takes the defaults")
    labels: list[Annotated[str, BeforeValidator(str)]] | None = Field(
        None, min_length=2, description="A classifier's classes. If unset, the training data's, sorted"
    )
    config: dict[str, Any] = Field({}, description="Changes to the model's own config, such as its dropout")


class HuggingFaceConfig(Section):
    model: ModelConfig
    train_input: Annotated[InputSection | None, ByProcessor(PROCESSORS[0])] = None
    eval_input: Annotated[InputSection | None, ByProcessor(PROCESSORS[0])] = None

"""The keys of params.yaml that belong to this model. Any other key in these sections is an error."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from modelzoo.common.config import ByProcessor, InputSection, LossName
from modelzoo.transformers.pytorch.bert.config import EncoderConfig, EncoderSections
from modelzoo.transformers.pytorch.key_types import Rate
from modelzoo.transformers.spelling import any_case

DEFAULT_PROCESSOR = "SST2DataProcessor"

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


class ModelConfig(EncoderConfig):
    no_effect = frozenset({"is_mnli_dataset"})  # MNLI is recognised by the keys of its batches

    name: str = Field("bert/classifier", description="The model's name")
    num_labels: PositiveInt = Field(description="The number of classes, or of values to predict")
    problem_type: Annotated[ProblemType, any_case()] = Field(
        "single_label_classification", description="One class an example, any number of classes, or values"
    )
    task_dropout: Rate | None = Field(
        None, description="Dropout before the output layer. `dropout_rate` if unset"
    )
    loss: LossName = Field("BertForSequenceClassificationLoss", description="A registered loss")

    @model_validator(mode="after")
    def _check_num_labels(self) -> Self:
        if self.problem_type == "single_label_classification" and self.num_labels < 2:
            raise ValueError("num_labels should be at least 2. For one value, set problem_type: regression")
        return self


class BertClassifierConfig(EncoderSections):
    model: ModelConfig
    train_input: Annotated[InputSection | None, ByProcessor(DEFAULT_PROCESSOR)] = None
    eval_input: Annotated[InputSection | None, ByProcessor(DEFAULT_PROCESSOR)] = None

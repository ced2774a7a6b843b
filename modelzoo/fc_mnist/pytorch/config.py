"""The keys of params.yaml that belong to this model. Any other key in these sections is an error."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from csrun.user_input.validation import Section

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class ModelConfig(Section):
    name: str = "fc_mnist"
    hidden_sizes: list[PositiveInt] | None = None
    hidden_size: PositiveInt | None = None
    depth: Annotated[int, Field(ge=0, le=10_000)] | None = None
    activation_fn: Annotated[Literal["relu", "gelu", "silu", "tanh", "sigmoid"], _AnyCase] = "relu"
    dropout: float = Field(0.0, ge=0, lt=1)
    use_bias: bool = True
    compute_eval_metrics: bool = True
    to_float16: bool = False
    # Read by the trainer.
    mixed_precision: bool = False
    use_bfloat16: bool | None = None
    fp16_type: Annotated[Literal["float16", "bfloat16", "cbfloat16"], _AnyCase] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [value is not None for value in (self.hidden_sizes, self.hidden_size, self.depth)]
        if given not in ([True, False, False], [False, True, True]):
            raise ValueError("give either hidden_sizes, or both hidden_size and depth")
        if self.to_float16:
            raise ValueError("to_float16 is not supported; remove it and set mixed_precision: true")
        return self

    @property
    def hidden_widths(self) -> list[int]:
        if self.hidden_size is None or self.depth is None:
            return self.hidden_sizes or []
        return [self.hidden_size] * self.depth


class InputConfig(Section):
    data_dir: str = "./data"
    batch_size: PositiveInt
    shuffle: bool = True
    # Unset, training drops a short last batch and evaluation keeps it.
    drop_last_batch: bool | None = Field(None, validation_alias=AliasChoices("drop_last_batch", "drop_last"))
    num_workers: NonNegativeInt = 0
    use_fake_data: bool = False
    # Read by the trainer.
    micro_batch_size: PositiveInt | Annotated[Literal["auto"], _AnyCase] | None = "auto"


class MNISTConfig(Section):
    model: ModelConfig
    train_input: InputConfig | None = None
    eval_input: InputConfig | None = None

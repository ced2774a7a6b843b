"""The keys of params.yaml that belong to this model. Any other key in these sections is an error."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from csrun.user_input.validation import Section
from modelzoo.transformers.data_processing.input_config import GptInputConfig
from modelzoo.transformers.pytorch.initializers import Initializer
from modelzoo.transformers.spelling import any_case

Rate = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ModelConfig(Section):
    name: str = "gpt2"
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 768
    num_hidden_layers: int = Field(12, ge=1, le=10_000)
    num_heads: PositiveInt = 12
    filter_size: PositiveInt = 3072
    nonlinearity: Annotated[Literal["gelu", "gelu_new", "relu", "silu"], any_case()] = "gelu"
    norm_type: Annotated[Literal["layernorm"], any_case()] = "layernorm"
    layer_norm_epsilon: Factor = 1e-5

    max_position_embeddings: PositiveInt = 1024
    use_position_embedding: bool = True
    position_embedding_type: Annotated[Literal["learned"], any_case()] | None = "learned"
    share_embedding_weights: bool = True
    embedding_layer_norm: bool = False
    embeddings_scale: Factor = 1.0
    output_logits_scale: Factor | None = None

    attention_type: Annotated[Literal["scaled_dot_product", "dot_product"], any_case()] = "scaled_dot_product"
    scale_qk_dot_by_d: bool = False
    fixed_sparse_attention: Any = None

    use_projection_bias_in_attention: bool = True
    use_ffn_bias_in_attention: bool = True
    use_ffn_bias: bool = True
    use_bias_in_output: bool = False

    dropout_rate: Rate = 0.1
    embedding_dropout_rate: Rate | None = None
    attention_dropout_rate: Rate | None = None

    initializer_range: Factor = 0.02
    initializer: Initializer | None = None
    embedding_initializer: Initializer | None = None
    output_layer_initializer: Initializer | None = None

    loss_scaling: Annotated[Literal["num_tokens", "batch_size"], any_case()] = "num_tokens"
    loss_weight: Factor = 1.0
    compute_eval_metrics: bool = True

    # Read by the trainer.
    mixed_precision: bool = False
    # Accepted, with no effect.
    use_bfloat16: bool | None = None
    fp16_type: Annotated[Literal["float16", "bfloat16", "cbfloat16"], any_case()] | None = None
    precision_opt_level: int | None = None
    allow_multireplica: bool | None = None
    attention_kernel: str | None = None
    attention_softmax_fp32: bool | None = None  # it always is
    boundary_casting: bool | None = None
    tf_summary: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _weight_implies_scaling(cls, data: Any) -> Any:
        """Release 1.7 has no loss_scaling key, and always divides by the batch size."""
        if isinstance(data, Mapping) and data.get("loss_weight", 1) != 1:
            return {"loss_scaling": "batch_size", **data}
        return data

    @field_validator("fixed_sparse_attention")
    @classmethod
    def _refuse(cls, value: Any, info: ValidationInfo) -> None:
        if value:
            raise ValueError(
                f"{info.field_name} is not implemented. Remove it to attend to all earlier tokens"
            )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.hidden_size % self.num_heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) should be a multiple of num_heads ({self.num_heads})"
            )
        if self.loss_scaling == "num_tokens" and self.loss_weight != 1:
            raise ValueError(
                "loss_weight applies only to loss_scaling: batch_size. Set that, or remove loss_weight"
            )
        return self

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model can take, or None if it does not embed positions."""
        embeds = self.use_position_embedding and self.position_embedding_type
        return self.max_position_embeddings if embeds else None

    @property
    def attention_scale(self) -> float:
        if self.attention_type == "dot_product":
            return 1.0
        return (self.hidden_size // self.num_heads) ** (-1.0 if self.scale_qk_dot_by_d else -0.5)

    def dropout_or(self, rate: float | None) -> float:
        return self.dropout_rate if rate is None else rate


class Gpt2Config(Section):
    model: ModelConfig
    train_input: GptInputConfig | None = None
    eval_input: GptInputConfig | None = None

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for name in ("train_input", "eval_input"):
            length = getattr(getattr(self, name), "max_sequence_length", None)
            if length and self.model.positions and length > self.model.positions:
                raise ValueError(
                    f"{name}.max_sequence_length is {length}, but model.max_position_embeddings is only "
                    f"{self.model.positions}"
                )
        return self

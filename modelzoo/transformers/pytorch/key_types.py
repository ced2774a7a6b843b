"""Types of the keys that the transformers' config classes share."""

from typing import Annotated, Literal

from pydantic import Field

from modelzoo.transformers.spelling import any_case

Rate = Annotated[float, Field(ge=0, lt=1)]  # a probability, as for dropout
Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Depth = Annotated[int, Field(ge=1, le=10_000)]  # a number of layers
PositionType = Annotated[Literal["learned", "fixed", "relative", "rotary", "alibi"], any_case()]
AttentionType = Annotated[Literal["scaled_dot_product", "dot_product"], any_case()]

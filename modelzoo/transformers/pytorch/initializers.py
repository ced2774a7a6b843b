"""How a weight starts: the `{name, mean, std, a, b}` entries of a params file."""

from typing import Annotated, Any, Literal, Self

from pydantic import FiniteFloat, PositiveFloat, model_validator
from torch import Tensor, nn

from csrun.user_input.validation import Section
from modelzoo.transformers.spelling import any_case

# The settings that each distribution needs, and those that it may have.
_KEYS = {
    "truncated_normal": ({"std"}, {"mean", "a", "b"}),
    "normal": ({"std"}, {"mean"}),
    "uniform": ({"a", "b"}, set()),
    "xavier_normal": (set(), {"gain"}),
    "xavier_uniform": (set(), {"gain"}),
}


class Initializer(Section):
    name: Annotated[
        Literal["truncated_normal", "normal", "uniform", "xavier_normal", "xavier_uniform"], any_case()
    ] = "truncated_normal"
    mean: FiniteFloat | None = None
    std: PositiveFloat | None = None
    a: FiniteFloat | None = None
    b: FiniteFloat | None = None
    gain: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed, optional = _KEYS[self.name]
        arguments = self._arguments()
        if missing := needed - arguments.keys():
            raise ValueError(f"{self.name} needs {' and '.join(sorted(missing))}")
        if unused := arguments.keys() - needed - optional:
            raise ValueError(f"{self.name} has no use for {' and '.join(sorted(unused))}")
        if "a" in arguments and arguments["a"] >= arguments["b"]:
            raise ValueError("the lower bound a should be less than the upper bound b")
        return self

    def _arguments(self) -> dict[str, float]:
        given = self.model_dump(exclude={"name"}, exclude_none=True)
        if self.name == "truncated_normal" and self.std:
            mean = self.mean or 0.0
            return {"a": mean - 2 * self.std, "b": mean + 2 * self.std, **given}
        return given

    def fill(self, weight: Tensor) -> None:
        if not weight.is_meta:  # a model that is only being checked has no values
            getattr(nn.init, f"{self.name.replace('truncated', 'trunc')}_")(weight, **self._arguments())

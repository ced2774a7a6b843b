"""The keys of `train_input` and `eval_input` for the GPT data processors."""

from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from modelzoo.common.config import ProcessorName, Section

from .loading import Folders, LoaderConfig


def parse_subset(text: str) -> list[tuple[Fraction, Fraction]]:
    """Parse "0.0-0.5,0.9-1.0" into exact fractions, so that adjacent subsets have no overlap and no gap."""
    try:
        pairs = [[Fraction(str(float(end))) for end in span.split("-")] for span in text.split(",")]
        spans = sorted((start, stop) for start, stop in pairs)
    except ValueError:
        raise ValueError("write fractions of the data, such as 0.0-0.5 or 0.0-0.1,0.9-1.0") from None
    if not all(0 <= start < stop <= 1 for start, stop in spans):
        raise ValueError("each range should rise, and lie between 0 and 1")
    if any(first[1] > second[0] for first, second in pairwise(spans)):
        raise ValueError("the ranges should not overlap")
    return spans


def _checked_subset(text: str) -> str:
    parse_subset(text)
    return text


Subset = Annotated[str, AfterValidator(_checked_subset)]
Count = Annotated[int, Field(gt=0, lt=2**48)]

_DATA_DIR = "A folder of HDF5 files or a list of them, relative to the working directory"
_DATA_SUBSET = "Fractions of the examples to use, such as `0.0-0.5,0.9-1.0`"


class MixtureSource(Section):
    """One entry of `mixture`."""

    data_dir: Folders = Field(description=_DATA_DIR)
    weight: float = Field(gt=0, allow_inf_nan=False, description="Its relative sampling weight")
    data_subset: Subset | None = Field(None, description=_DATA_SUBSET)


class TokensConfig(LoaderConfig):
    shuffle: bool = Field(False, description="Shuffle anew in each epoch")
    pad_last: bool = Field(False, description="Fill a short last batch with examples whose mask is 0")

    def drops_last(self, section: str) -> bool:
        return not self.pad_last and super().drops_last(section)

    @model_validator(mode="after")
    def _check_last_batch(self) -> Self:
        if self.pad_last and self.drop_last:
            raise ValueError("pad_last and drop_last exclude each other. Keep one")
        return self


class GptInputConfig(TokensConfig):
    """The keys for data in the GPT HDF5 layout."""

    no_effect = frozenset({"vocab_size", "sort_files"})

    data_processor: ProcessorName = Field("GptHDF5DataProcessor", description="A registered data processor")
    data_dir: Folders | None = Field(None, description=_DATA_DIR)
    mixture: Annotated[list[MixtureSource], Field(min_length=1)] | None = Field(
        None, description="In place of `data_dir`: several sources, each with a weight"
    )
    data_subset: Subset | None = Field(None, description=_DATA_SUBSET)
    num_samples: Count | None = Field(
        None, description="Examples in an epoch; all if unset. The next epoch continues with the others"
    )
    max_sequence_length: PositiveInt | None = Field(
        None, description="Cuts token streams into examples. Other files keep their own length"
    )
    use_vsl: bool = Field(
        False,
        description="The data also has the rows `attention_span` and `position_ids`, which keep the "
        "documents in an example from seeing each other",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.data_dir is None) == (self.mixture is None):
            raise ValueError("give either data_dir or mixture")
        if self.mixture and self.data_subset:
            raise ValueError("with a mixture, data_subset goes in each of its entries")
        return self

    @property
    def sources(self) -> list[MixtureSource]:
        if self.mixture:
            return self.mixture
        return [MixtureSource(data_dir=self.data_dir or "", weight=1, data_subset=self.data_subset)]


class DummyInputConfig(TokensConfig):
    """The keys for random tokens."""

    no_effect = frozenset({"data_dir"})  # so a real params file needs only another data_processor

    num_samples: Count = Field(10_000, description="Examples in the data set")
    max_sequence_length: PositiveInt | None = Field(
        None, description="Tokens in an example; the model's `max_position_embeddings` if unset"
    )
    vocab_size: Annotated[int, Field(gt=0, le=2**31)] | None = Field(
        None, description="Token ids are uniform below this; the model's `vocab_size` if unset"
    )
    seed: NonNegativeInt = Field(0, description="Seeds the random tokens")

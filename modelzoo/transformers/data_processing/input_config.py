"""The keys of `train_input` and `eval_input` for data in the GPT HDF5 layout."""

from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from csrun.user_input.validation import Section
from modelzoo.transformers.spelling import any_case


def parse_subset(text: str) -> list[tuple[Fraction, Fraction]]:
    """Read "0.0-0.5,0.9-1.0" exactly, so that two subsets that meet share no example and lose none."""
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
Folders = str | Annotated[list[str], Field(min_length=1)]


class Source(Section):
    data_dir: Folders
    weight: float = Field(gt=0, allow_inf_nan=False)
    data_subset: Subset | None = None


class GptInputConfig(Section):
    data_processor: Annotated[
        Literal["GptHDF5DataProcessor", "GptHDF5MapDataProcessor"],
        any_case("GptHDF5DataProcessor", "GptHDF5MapDataProcessor"),
    ] = "GptHDF5DataProcessor"
    data_dir: Folders | None = None
    mixture: Annotated[list[Source], Field(min_length=1)] | None = None
    data_subset: Subset | None = None
    num_samples: Annotated[int, Field(gt=0, lt=2**48)] | None = None
    max_sequence_length: PositiveInt | None = None
    batch_size: PositiveInt
    shuffle: bool = False
    shuffle_seed: int | None = None
    drop_last: bool | None = None  # unset, training drops a short last batch and evaluation keeps it
    pad_last: bool = False
    num_workers: NonNegativeInt = 0
    prefetch_factor: PositiveInt | None = 10
    persistent_workers: bool = True
    use_vsl: bool = False
    # Read by the trainer.
    micro_batch_size: PositiveInt | Annotated[Literal["auto", "explore", "disable"], any_case()] | None = (
        "auto"
    )
    # Accepted, with no effect: the whole data set is shuffled, training repeats it, and the model has the
    # vocabulary.
    shuffle_buffer: int | None = None
    repeat: bool | None = None
    vocab_size: int | None = None
    use_worker_cache: bool | None = None
    use_multiple_workers: bool | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.data_dir is None) == (self.mixture is None):
            raise ValueError("give either data_dir or mixture")
        if self.mixture and self.data_subset:
            raise ValueError("with a mixture, data_subset goes in each of its entries")
        if self.pad_last and self.drop_last:
            raise ValueError("pad_last and drop_last exclude each other. Keep one")
        if self.use_vsl:
            raise ValueError("use_vsl (attention that stops at the end of a document) is not implemented")
        return self

    @property
    def sources(self) -> list[Source]:
        return self.mixture or [Source(data_dir=self.data_dir or "", weight=1, data_subset=self.data_subset)]

"""The data processors that read text, chats or tables directly, or a `datasets` data set of the user's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import ConfigDict, Field, PositiveInt
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.common.registry import registry
from modelzoo.transformers.spelling import any_case

from .loading import Folders, LoaderConfig, Processor, paths
from .preparing.answers import RecordKeys
from .preparing.records import RecordReader
from .preparing.sources import find_files
from .preparing.tokenization import load_tokenizer
from .reading.sampling import ExamplePool, MixtureSampler
from .reading.tasks import TASKS, Task
from .reading.tokenized import StoredExamples, StreamedExamples

log = logging.getLogger(__name__)


class RecordsConfig(RecordKeys, LoaderConfig):
    """The keys of `HuggingFaceDataProcessor`."""

    data: Folders = Field(description="Files, folders or a data set on the hub; one, or a list")
    split: str | None = Field(None, description="Of a data set that has several")
    format: Annotated[Literal["text", "jsonl", "json", "csv", "parquet"], any_case()] | None = Field(
        None, description="If unset, each file's name and content decide"
    )
    encoding: str = Field("utf-8", description="Of text files")
    tokenizer: str | None = Field(
        None, description="A Hugging Face name or folder. If unset, the model's, or bytes"
    )
    max_sequence_length: Annotated[int, Field(ge=4)] = Field(128, description="The most tokens in a row")
    pad_to_multiple_of: PositiveInt = Field(
        32, description="A batch is as long as its longest row, rounded up to this. The GPT models pad fully"
    )
    label_key: str = Field("label", description="The key or column of a classifier's label")
    text_pair_key: str | None = Field(None, description="That of a classifier's second text")
    prompt_prefix: str = Field("", description="Text to put before a seq2seq model's input")
    masked_lm_prob: float = Field(0.15, gt=0, lt=1, description="The share of tokens that are masked")
    shuffle: bool | None = Field(None, description="Shuffle anew in each epoch. If unset, only for training")  # type: ignore[assignment]
    shuffle_buffer: PositiveInt | None = Field(
        None, description="The examples among which an iterable data set is shuffled. If unset, ten batches"
    )


class _SubclassConfig(RecordsConfig):
    model_config = ConfigDict(extra="allow")

    data: Folders | None = None  # type: ignore[assignment]


@registry.register_datasetprocessor("HuggingFaceDataProcessor")
class HuggingFaceDataProcessor(Processor):
    """Tokenizes all records once, and then reads them in any order.

    A subclass may instead set `self.dataset`, and `self.data_collator` if it likes, before it calls this
    constructor. `task`, `tokenizer` and `labels` are the model's. The task "gpt" is the zoo's GPT.
    """

    config_class = RecordsConfig
    is_iterable: ClassVar[bool] = False
    dataset: Any = None
    data_collator: Callable[[Any], Any] | None = None

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__ and "config_class" not in vars(cls):
            cls.config_class = _SubclassConfig

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        task: str = "gpt",
        tokenizer: str = "bytes",
        labels: Sequence[str] = (),
        vocab_size: int | None = None,
        positions: int | None = None,
    ) -> None:
        self.config, self.section = validate(self.config_class, params, section), section
        self._shuffles = section == "train_input" if self.config.shuffle is None else self.config.shuffle
        self._task: Task | None = None
        if self.dataset is not None:
            return
        config = self.config
        if positions and config.max_sequence_length > positions:
            raise UserError(
                f"{section}.max_sequence_length is above the model's {positions} positions. Lower it."
            )
        loaded = load_tokenizer(config.tokenizer or tokenizer)
        if task != "gpt" and not loaded.loaded:
            raise UserError(f"{section}.tokenizer should be a Hugging Face name or folder.")
        if vocab_size and loaded.vocab_size > vocab_size:
            raise UserError(
                f"The tokenizer has {loaded.vocab_size} tokens, but the model's vocab_size is {vocab_size}. "
                f"Check {section}.tokenizer."
            )
        self._task = TASKS[task](loaded, config, section, labels)
        self.data_collator = self._task.collate

    def dataset_and_sampler(self) -> tuple[Any, Any]:
        config, seed = self.config, self.config.effective_seed
        buffer = (config.shuffle_buffer or 10 * config.batch_size) if self._shuffles else 0
        if self._task:
            records = read_records(config, self.section)
            if self.is_iterable:
                return StreamedExamples(records, self._task, buffer, seed), None
            self.dataset, self._task = StoredExamples(records(), self._task), None
        if isinstance(self.dataset, IterableDataset):
            can_shuffle = buffer and hasattr(self.dataset, "shuffle")
            return self.dataset.shuffle(seed=seed, buffer_size=buffer) if can_shuffle else self.dataset, None  # type: ignore[attr-defined]
        return self.dataset, MixtureSampler(
            [ExamplePool([range(len(self.dataset))])], None, self._shuffles, seed
        )

    def collate(self, examples: Any) -> dict[str, Tensor]:
        return (self.data_collator or _collate_lists)(examples)

    def blank_batch(self) -> dict[str, Tensor]:
        return next(iter(self.create_dataloader()))


@registry.register_datasetprocessor("HuggingFaceIterableDataProcessor")
class HuggingFaceIterableDataProcessor(HuggingFaceDataProcessor):
    """Tokenizes the records as training reads them, so it starts at once on data of any size."""

    is_iterable = True


def read_records(config: RecordsConfig, section: str) -> Callable[[], Any]:
    """Return a function that yields the section's records from the start."""
    if not config.data:
        raise UserError(f"{section}.data is missing.")
    try:
        "".encode(config.encoding)
    except LookupError:
        raise UserError(f"{section}.encoding is {config.encoding}, which Python does not know.") from None
    files, _ = find_files(paths(config.data))
    reader = RecordReader(format=config.format, encoding=config.encoding, split=config.split)
    return lambda: (record for path in files for record in reader.records(path))


def _collate_lists(examples: list[Any]) -> Any:
    """A `datasets` data set gives lists, which torch's own function would transpose."""
    if isinstance(examples[0], Mapping):
        examples = [{key: _as_tensor(value) for key, value in example.items()} for example in examples]
    return default_collate(examples)


def _as_tensor(value: Any) -> Any:
    return (
        torch.tensor(value) if isinstance(value, list) and value and not isinstance(value[0], str) else value
    )

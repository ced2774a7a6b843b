"""For each kind of model: how a record becomes examples, and how examples become a batch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from csrun.errors import UserError

from ..hdf5_layout import FEATURES
from ..preparing.answers import Sample, SampleEncoder, show_sample
from ..preparing.packing import in_windows, pad_sample
from ..preparing.records import Record
from ..preparing.tokenization import Tokenizer

IGNORED = -100  # the label of a position that is not in the loss, as in transformers


class Example(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray  # each task has its own meaning for these


class Task:
    def __init__(self, tokenizer: Tokenizer, config: Any, section: str, labels: Sequence[str]) -> None:
        self.tokenizer, self.config, self.section, self.labels = tokenizer, config, section, labels
        self.encoder = SampleEncoder(tokenizer, config, f"{section}.")
        self.length, self.pad_id = config.max_sequence_length, tokenizer.pad_id

    def examples(self, record: Record) -> Iterator[Example]:
        raise NotImplementedError

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        rows = [example.ids for example in examples]
        return {
            "input_ids": self.padded(rows, self.pad_id),
            "attention_mask": self.padded(map(np.ones_like, rows), 0),
        }

    def show(self, example: Example) -> str:
        return f"An example: {self.tokenizer.show(example.ids.tolist())!r:.400}"

    def padded(self, rows: Any, value: int) -> Tensor:
        rows, step = list(rows), self.config.pad_to_multiple_of
        length = min(-(-max(map(len, rows)) // step) * step, self.length)
        return torch.tensor(
            np.stack([np.pad(row, (0, length - len(row)), constant_values=value) for row in rows])
        ).long()

    def tokenize(self, text: str, pair: str | None = None, *, is_target: bool = False) -> Any:
        """Tokenize with the special tokens, and count a text that has to be cut."""
        texts = {"text_target": text} if is_target else {"text": text, "text_pair": pair}
        encoded = self.tokenizer.loaded(**texts, verbose=False)
        if len(encoded["input_ids"]) <= self.length:
            return encoded
        self.encoder.counts["truncated"] += 1
        return self.tokenizer.loaded(**texts, truncation=True, max_length=self.length)

    def is_empty(self, *texts: str) -> bool:
        if is_empty := not all(map(str.strip, texts)):
            self.encoder.counts["dropped with an empty part"] += 1
        return is_empty


class CausalLM(Task):
    """The targets say which tokens are labels. Hugging Face's models shift the labels themselves."""

    extra_tokens = 0  # that a sample may have beyond a row's length

    def examples(self, record: Record) -> Iterator[Example]:
        encoder, most = self.encoder, self.length + self.extra_tokens
        if (kind := encoder.kind_of(record)) == "text":
            samples = list(in_windows(whole, most - 1)) if (whole := encoder.document(record)) else []
        else:
            samples = [sample] if (sample := encoder.answered(record, kind, most)) else []
        return itertools.starmap(Example, samples)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        labels = (np.where(in_loss, ids, IGNORED) for ids, in_loss in examples)
        return super().collate(examples) | {"labels": self.padded(labels, IGNORED)}

    def show(self, example: Example) -> str:
        return show_sample(self.tokenizer, Sample(example.ids, np.append(False, example.targets[1:])))


class ZooGpt(CausalLM):
    extra_tokens = 1

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        rows = np.stack([pad_sample(Sample(*example), self.length, self.pad_id) for example in examples], 1)
        return dict(zip(FEATURES, map(torch.tensor, rows), strict=True))


class MaskedLM(Task):
    """The targets say which tokens may be masked. Each batch draws its masks anew."""

    def examples(self, record: Record) -> Iterator[Example]:
        start, end = self.tokenizer.start_ids, self.tokenizer.end_ids
        if self.tokenizer.loaded.mask_token_id is None:
            raise UserError(
                "The task masked_lm needs a tokenizer that has a mask token. Choose another model."
            )
        text, room = self.encoder.text(record, "text_key"), self.length - len(start) - len(end)
        ids = [] if self.is_empty(text) else self.tokenizer.encode(text)
        for part in (ids[at : at + room] for at in range(0, len(ids), room)):
            yield Example(
                np.array([*start, *part, *end]), np.pad(np.ones(len(part), int), (len(start), len(end)))
            )

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        batch = super().collate(examples)
        may_mask = self.padded((each.targets for each in examples), 0).bool()
        ids = batch["input_ids"]
        draws = torch.rand(ids.shape).masked_fill(~may_mask, 1)
        # Without a single label the loss would be NaN.
        is_label = draws <= max(self.config.masked_lm_prob, draws.min().item())
        choice, any_token = torch.rand(ids.shape), torch.randint(self.tokenizer.vocab_size, ids.shape)
        hidden = torch.where(
            choice < 0.8, self.tokenizer.loaded.mask_token_id, torch.where(choice < 0.9, any_token, ids)
        )
        return batch | {
            "input_ids": torch.where(is_label, hidden, ids),
            "labels": ids.masked_fill(~is_label, IGNORED),
        }


class SequenceClassification(Task):
    """The targets are the class, followed by the segment ids if the model has those."""

    def examples(self, record: Record) -> Iterator[Example]:
        text, label = self.encoder.text(record, "text_key"), label_of(record, self.config, self.section)
        if not self.is_empty(text, label):
            yield self.example(record, self._class_of(label, record))

    def example(self, record: Record, class_id: int) -> Example:
        pair = self.encoder.text(record, "text_pair_key") if self.config.text_pair_key else None
        encoded = self.tokenize(self.encoder.text(record, "text_key"), pair)
        segments = encoded.get("token_type_ids", ()) if pair is not None else ()
        return Example(np.array(encoded["input_ids"]), np.array([class_id, *segments]))

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        batch = super().collate(examples) | {
            "labels": torch.tensor([int(each.targets[0]) for each in examples])
        }
        if len(examples[0].targets) > 1:
            batch["token_type_ids"] = self.padded((each.targets[1:] for each in examples), 0)
        return batch

    def show(self, example: Example) -> str:
        return f"{super().show(example)}, with the label {self.labels[example.targets[0]]}"

    def _class_of(self, label: str, record: Record) -> int:
        if label in self.labels:
            return self.labels.index(label)
        if label.isdecimal() and int(label) < len(self.labels) and not any(map(str.isdecimal, self.labels)):
            return int(label)
        raise UserError(
            f"{record.where} has the label {label!r:.60}, but the classes are {list(self.labels)[:20]}. "
            "Correct it, or list all classes in model.labels."
        )


class Unlabelled(SequenceClassification):
    """For predictions. No record is dropped, so that they line up with the data."""

    def examples(self, record: Record) -> Iterator[Example]:
        yield self.example(record, 0)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {key: value for key, value in super().collate(examples).items() if key != "labels"}

    def show(self, example: Example) -> str:
        return Task.show(self, example)


class Seq2Seq(Task):
    """The targets are the answer's tokens."""

    def examples(self, record: Record) -> Iterator[Example]:
        prompt, answer = (self.encoder.text(record, key) for key in ("prompt_key", "completion_key"))
        if not self.is_empty(prompt, answer):
            encoded = self.tokenize(self.config.prompt_prefix + prompt), self.tokenize(answer, is_target=True)
            yield Example(*(np.array(each["input_ids"]) for each in encoded))

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return super().collate(examples) | {
            "labels": self.padded((each.targets for each in examples), IGNORED)
        }

    def show(self, example: Example) -> str:
        answer = self.tokenizer.show(example.targets.tolist())
        return f"{super().show(example)}, with its loss on {answer!r:.400}"


TASKS: dict[str, type[Task]] = {
    "gpt": ZooGpt,
    "causal_lm": CausalLM,
    "masked_lm": MaskedLM,
    "sequence_classification": SequenceClassification,
    "unlabelled": Unlabelled,
    "seq2seq": Seq2Seq,
}


def label_of(record: Record, config: Any, section: str) -> str:
    """Return the label as text, or "" if it is missing. A spreadsheet may write the class 1 as 1.0."""
    value = record.value(config.label_key, f"{section}.label_key")
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_missing else str(value).strip()
    whole, _, fraction = text.partition(".")
    if isinstance(value, list | dict) or (
        whole.lstrip("-").isdecimal() and fraction.isdecimal() and int(fraction)
    ):
        raise UserError(f"{record.where} has the label {text:.60}, but a class is a name or a whole number.")
    return whole if whole.lstrip("-").isdecimal() and fraction.isdecimal() else text

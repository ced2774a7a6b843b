"""A vocabulary as T5 reads it: word pieces, special tokens, and the sentinels that follow them."""

import logging
import re
from collections.abc import Sequence
from itertools import takewhile

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading.vocabulary import Lookup, read_vocabulary
from modelzoo.transformers.data_processing.t5_input_config import PiecesInputConfig

log = logging.getLogger(__name__)

SENTINEL = re.compile(r"<extra_id_\d+>")


def listed_sentinels(tokens: Sequence[str]) -> int:
    """How many sentinels end a vocabulary, as they do Hugging Face's."""
    return len(list(takewhile(SENTINEL.fullmatch, reversed(tokens))))


class PieceIds:
    def __init__(self, file: str, extra_ids: int, config: PiecesInputConfig) -> None:
        self._vocabulary = vocabulary = read_vocabulary(file)
        self._extra_ids = extra_ids
        self.size = len(vocabulary) + extra_ids
        self.sentinels = extra_ids + listed_sentinels(vocabulary.tokens)
        self.oov, self.eos = vocabulary.special(config.oov_token), vocabulary.special(config.eos_token)
        self._lookup = Lookup(vocabulary, self.oov, config.do_lower)
        pad = (
            vocabulary.special(config.pad_token)
            if config.pad_token
            else vocabulary.ids.get("<pad>", self.oov)
        )
        self.sos = (
            vocabulary.special(config.sos_token) if config.sos_token else vocabulary.ids.get("<s>", pad)
        )
        self.input_pad = pad if config.input_pad_id is None else config.input_pad_id
        self.labels_pad = pad if config.labels_pad_id is None else config.labels_pad_id

    def __call__(self, pieces: Sequence[str]) -> list[int]:
        return self._lookup(pieces)

    def check_fits(self, model_size: int | None, section: str, key: str) -> None:
        if model_size and self.size > model_size:
            raise UserError(
                f"{section}: {self._vocabulary.source} has {len(self._vocabulary)} tokens and extra_ids adds "
                f"{self._extra_ids}, but model.{key} and model.extra_ids add up to only {model_size}. Raise "
                f"model.{key}, or name the vocabulary that the model was made for."
            )
        if model_size and max(self.input_pad, self.labels_pad) >= model_size:
            raise UserError(f"{section}: input_pad_id and labels_pad_id should be below {model_size}.")

    def warn_if_foreign(self, pieces: Sequence[str], section: str) -> None:
        """Plain text, or the pieces of another tokenizer, would train on little but the unknown token."""
        unknown = [piece for piece, number in zip(pieces, self(pieces), strict=True) if number == self.oov]
        if len(unknown) > len(pieces) / 10:
            log.warning(
                "%s: %d%% of a sample of the word pieces, such as %.40r, are not in %s. prepare_data.py cuts "
                "text into word pieces and writes their vocabulary.",
                *(section, 100 * len(unknown) // len(pieces), unknown[0], self._vocabulary.source),
            )

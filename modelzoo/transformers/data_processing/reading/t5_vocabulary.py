"""T5's vocabulary: the tokens of a vocabulary file, its special tokens, and the sentinels after them."""

import logging
import re
from collections.abc import Sequence
from itertools import takewhile

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading.vocabulary import TokenLookup, read_vocabulary
from modelzoo.transformers.data_processing.t5_input_config import Seq2SeqInputConfig

log = logging.getLogger(__name__)

SENTINEL = re.compile(r"<extra_id_\d+>")


def count_trailing_sentinels(tokens: Sequence[str]) -> int:
    """Count the sentinels at the end of a vocabulary, which is where Hugging Face lists them."""
    return len(list(takewhile(SENTINEL.fullmatch, reversed(tokens))))


class T5Vocabulary:
    """Maps tokens to ids. `size` includes the `extra_ids` sentinels that follow the file's tokens."""

    def __init__(self, file: str, extra_ids: int, config: Seq2SeqInputConfig) -> None:
        self._vocabulary = vocabulary = read_vocabulary(file)
        self._extra_ids = extra_ids
        self.size = len(vocabulary) + extra_ids
        self.sentinels = extra_ids + count_trailing_sentinels(vocabulary.tokens)
        self.oov, self.eos = vocabulary.special_id(config.oov_token), vocabulary.special_id(config.eos_token)
        self._lookup = TokenLookup(vocabulary, self.oov, config.do_lower)
        pad = self._special_or(config.pad_token, vocabulary.ids.get("<pad>", self.oov))
        self.sos = self._special_or(config.sos_token, vocabulary.ids.get("<s>", pad))
        self.input_pad = pad if config.input_pad_id is None else config.input_pad_id
        self.labels_pad = pad if config.labels_pad_id is None else config.labels_pad_id

    def _special_or(self, token: str | None, default: int) -> int:
        return self._vocabulary.special_id(token) if token else default

    def __call__(self, tokens: Sequence[str]) -> list[int]:
        return self._lookup(tokens)

    def check_fits(self, model_size: int | None, section: str, key: str) -> None:
        if model_size and self.size > model_size:
            raise UserError(
                f"{section}: {self._vocabulary.source} has {len(self._vocabulary)} tokens and extra_ids adds "
                f"{self._extra_ids}, but model.{key} and model.extra_ids add up to only {model_size}. Raise "
                f"model.{key}, or name the vocabulary that the model was made for."
            )
        if model_size and max(self.input_pad, self.labels_pad) >= model_size:
            raise UserError(f"{section}: input_pad_id and labels_pad_id should be below {model_size}.")

    def warn_if_many_unknown(self, tokens: Sequence[str], section: str) -> None:
        """Warn if over a tenth of the tokens are unknown, as with plain text or another tokenizer's output."""
        unknown = [token for token, number in zip(tokens, self(tokens), strict=True) if number == self.oov]
        if len(unknown) > len(tokens) / 10:
            log.warning(
                "%s: %d%% of a sample of the word pieces, such as %.40r, are not in %s. prepare_data.py cuts "
                "text into word pieces and writes their vocabulary.",
                *(section, 100 * len(unknown) // len(tokens), unknown[0], self._vocabulary.source),
            )

"""Which tokens BERT has to guess, and what it is shown in their place."""

from collections.abc import Sequence

import numpy as np

from modelzoo.transformers.data_processing.example_processor import Example, padded
from modelzoo.transformers.data_processing.reading.vocabulary import CONTINUES, Vocabulary

# BERT's names, then RoBERTa's.
UNKNOWN, MASK, START, END = ("[UNK]", "<unk>"), ("[MASK]", "<mask>"), ("[CLS]", "<s>"), ("[SEP]", "</s>")
PAD = ("[PAD]", "<pad>")


class Masker:
    """Of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        share: float,
        max_predictions: int,
        *,
        whole_words: bool = False,
        mask_token: str | None = None,
        excluded: Sequence[str] | None = None,
    ) -> None:
        self.share, self.max_predictions = share, max_predictions
        self.mask_id = vocabulary.special(mask_token) if mask_token else vocabulary.special(*MASK)
        names = {name.lower() for name in ((*MASK, *START, *END, *PAD) if excluded is None else excluded)}
        self.can_hide = np.array([token.lower() not in names for token in vocabulary.tokens])
        self.replacements = np.flatnonzero(self.can_hide)
        self.starts_word = np.array(
            [not (whole_words and t.startswith(CONTINUES)) for t in vocabulary.tokens]
        )

    def example(
        self, ids: np.ndarray, length: int, pad_id: int, random: np.random.Generator, gather: bool = True
    ) -> Example:
        """With `gather` the labels are listed with their positions. Without, each lies at its position."""
        places = self._choose(ids, random)
        shown, draws = ids.copy(), random.random(len(places))
        shown[places[draws < 0.8]] = self.mask_id
        shown[places[draws >= 0.9]] = random.choice(self.replacements, (draws >= 0.9).sum())
        example = {
            "input_ids": padded(shown, length, pad_id),
            "attention_mask": padded([1] * len(ids), length),
        }
        if gather:
            listed = {"labels": ids[places], "masked_lm_mask": places >= 0, "masked_lm_positions": places}
            return example | {name: padded(values, self.max_predictions) for name, values in listed.items()}
        chosen = np.isin(np.arange(len(ids)), places)
        return example | {"labels": padded(ids * chosen, length), "masked_lm_mask": padded(chosen, length)}

    def _choose(self, ids: np.ndarray, random: np.random.Generator) -> np.ndarray:
        wanted = min(max(round(len(ids) * self.share), 1), self.max_predictions)
        places = np.flatnonzero(self.can_hide[ids])
        starts = np.flatnonzero(self.starts_word[ids[places]] | (np.diff(places, prepend=-2) > 1))
        ends = [*starts[1:], len(places)]
        chosen: list[int] = []
        for word in random.permutation(len(starts)):
            if len(chosen) + ends[word] - starts[word] <= wanted:
                chosen += places[starts[word] : ends[word]].tolist()
            if len(chosen) == wanted:
                break
        return np.array(sorted(chosen), np.int64)

"""BERT's masking: chooses the tokens to predict, and replaces them in the input."""

from collections.abc import Sequence

import numpy as np

from ..example_processor import Example, padded
from .vocabulary import CONTINUATION_PREFIX, Vocabulary

# BERT's names, then RoBERTa's.
UNKNOWN, MASK, START, END = ("[UNK]", "<unk>"), ("[MASK]", "<mask>"), ("[CLS]", "<s>"), ("[SEP]", "</s>")
PAD = ("[PAD]", "<pad>")


class Masker:
    """Of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        probability: float,
        max_predictions: int,
        *,
        whole_words: bool = False,
        mask_token: str | None = None,
        excluded: Sequence[str] | None = None,
    ) -> None:
        self.probability, self.max_predictions = probability, max_predictions
        self.mask_id = vocabulary.special_id(mask_token) if mask_token else vocabulary.special_id(*MASK)
        names = {name.lower() for name in ((*MASK, *START, *END, *PAD) if excluded is None else excluded)}
        self.can_mask = np.array([token.lower() not in names for token in vocabulary.tokens])
        self.replacements = np.flatnonzero(self.can_mask)
        self.starts_word = np.array(
            [not (whole_words and t.startswith(CONTINUATION_PREFIX)) for t in vocabulary.tokens]
        )

    def example(
        self, ids: np.ndarray, length: int, pad_id: int, rng: np.random.Generator, gather: bool = True
    ) -> Example:
        """Mask one sequence of ids, and pad it to `length`.

        With `gather`, the labels are a short list that goes with `masked_lm_positions`. Otherwise they are as
        long as the sequence.
        """
        positions = self._choose(ids, rng)
        inputs, draws = ids.copy(), rng.random(len(positions))
        inputs[positions[draws < 0.8]] = self.mask_id
        inputs[positions[draws >= 0.9]] = rng.choice(self.replacements, (draws >= 0.9).sum())
        example = {
            "input_ids": padded(inputs, length, pad_id),
            "attention_mask": padded([1] * len(ids), length),
        }
        if gather:
            mask = np.ones_like(positions)
            listed = {"labels": ids[positions], "masked_lm_mask": mask, "masked_lm_positions": positions}
            return example | {name: padded(values, self.max_predictions) for name, values in listed.items()}
        chosen = np.isin(np.arange(len(ids)), positions)
        return example | {"labels": padded(ids * chosen, length), "masked_lm_mask": padded(chosen, length)}

    def _choose(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted positions to mask. With `whole_words`, a word's tokens are chosen together."""
        num_to_mask = min(max(round(len(ids) * self.probability), 1), self.max_predictions)
        positions = np.flatnonzero(self.can_mask[ids])
        starts = np.flatnonzero(self.starts_word[ids[positions]] | (np.diff(positions, prepend=-2) > 1))
        ends = [*starts[1:], len(positions)]
        chosen: list[int] = []
        for word in rng.permutation(len(starts)):
            if len(chosen) + ends[word] - starts[word] <= num_to_mask:
                chosen += positions[starts[word] : ends[word]].tolist()
            if len(chosen) == num_to_mask:
                break
        return np.array(sorted(chosen), np.int64)

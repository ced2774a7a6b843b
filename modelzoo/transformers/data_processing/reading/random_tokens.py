"""A data set that needs no files, for trying a model and measuring its speed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True)
class RandomTokens(Dataset[dict[str, Tensor]]):
    """An example follows from the seed and its index alone, so any process can make any batch."""

    size: int
    sequence_length: int
    vocab_size: int
    seed: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.__getitems__([range(self.size)[index]]).items()}

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        generators = (np.random.default_rng([self.seed, index]) for index in indices)
        tokens = np.stack(
            [g.integers(self.vocab_size, size=self.sequence_length + 1, dtype=np.int32) for g in generators]
        )
        ids, labels = torch.from_numpy(tokens[:, :-1].copy()), torch.from_numpy(tokens[:, 1:].copy())
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

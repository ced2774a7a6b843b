import random
from itertools import pairwise

import pytest

from modelzoo.transformers.data_processing.preparing import sentence_pairs
from modelzoo.transformers.data_processing.preparing.sentence_pairs import in_blocks, pairs, single_segments


@pytest.mark.parametrize("documents", [1, 12])
def test_all_the_text_is_used_once_and_the_labels_are_true(monkeypatch, documents):
    monkeypatch.setattr(sentence_pairs, "BLOCK_TOKENS", 2000)
    dice, sentences, text = random.Random(0), [], []
    for document in range(documents):
        for _ in range(1200 // documents):
            sentences.append([(document, len(text) + n) for n in range(dice.randint(1, 6))])
            text += sentences[-1]
        sentences += [None, None]
    blocks = list(in_blocks(sentences))
    made = [pair for block in blocks for pair in pairs(block, 13, dice)]
    assert len(blocks) > 1
    assert [token for block in blocks for segment in single_segments(block, 13) for token in segment] == text
    assert [token for a, b, is_random in made for token in (a if is_random else a + b)] == text
    for first, second, is_random in made:
        assert len(first + second) <= 13
        assert all((a[0], a[1] + 1) == b for a, b in pairwise(first + second)) != is_random
    assert sum(pair.is_random for pair in made) / len(made) == pytest.approx(0.5, abs=0.06)

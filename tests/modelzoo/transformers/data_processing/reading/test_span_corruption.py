from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from modelzoo.transformers.data_processing.reading.span_corruption import (
    corrupt,
    corrupted_lengths,
    longest_text,
)


def restored(source, target, lowest_sentinel):
    spans = {}
    for token in target:
        if token >= lowest_sentinel:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [token for token in source if token >= lowest_sentinel]
    assert all(spans.values())
    return [token for word in source for token in spans.get(word, [word])]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 70) | st.integers(1, 900), st.integers(0, 99))
def test_source_and_target_give_back_the_text(length, seed):
    source, target = corrupt(list(range(length)), 1099, np.random.default_rng(seed))
    assert restored(source, target, 1000) == list(range(length))
    assert (len(source), len(target)) == corrupted_lengths(length)
    sentinels = [token for token in source if token >= 1000]
    assert sentinels == list(range(1099, 1099 - len(sentinels), -1))
    assert abs(len(target) - len(sentinels) - 0.15 * length) < 1


def test_the_lengths_of_the_paper():
    assert longest_text(511, 113, 100) == 568
    assert corrupted_lengths(568) == (511, 113)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 20), st.integers(0, 5))
def test_every_text_up_to_the_longest_fits_and_the_next_does_not(source_room, target_room, sentinels):
    def fits(length):
        source, target = corrupt([0] * length, 99, np.random.default_rng(0))
        return len(source) <= source_room and len(target) <= target_room and len({*target} - {0}) <= sentinels

    longest = longest_text(source_room, target_room, sentinels)
    assert all(map(fits, range(1, longest + 1)))
    assert not fits(longest + 1)


def test_span_lengths_are_evenly_spread():
    generator = np.random.default_rng(0)
    first_spans = Counter(corrupt(range(40), 99, generator)[1].index(98) - 1 for _ in range(1000))
    assert sorted(first_spans) == [1, 2, 3, 4, 5]
    assert min(first_spans.values()) > 160

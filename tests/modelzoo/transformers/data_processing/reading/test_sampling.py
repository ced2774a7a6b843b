import itertools
from collections import Counter

import numpy as np
import pytest

from modelzoo.transformers.data_processing.reading.sampling import ExamplePool, MixtureSampler, permute


@pytest.mark.parametrize("size", [1, 2, 3, 63, 64, 65, 129, 1000, 20_000])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, 7)) == list(range(size))


def test_every_order_is_about_as_likely():
    seeds = np.repeat(np.arange(4800), 4)
    orders = Counter(map(tuple, permute(np.tile(np.arange(4), 4800), 4, seeds).reshape(-1, 4).tolist()))
    assert len(orders) == 24
    assert 150 < min(orders.values()) < max(orders.values()) < 250


def test_a_trillion_examples_need_no_table():
    first = list(itertools.islice(MixtureSampler([ExamplePool([range(10**12)])], None, True, 1), 10_000))
    assert len(set(first)) == 10_000
    assert np.histogram(first, 10, (0, 10**12))[0].min() > 900


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_mixture_keeps_its_weights_and_uses_every_example_before_any_again(shuffle):
    sampler = MixtureSampler(
        [ExamplePool([range(10)], 3), ExamplePool([range(10, 30), range(50, 70)], 1)], 80, shuffle, 1
    )
    first = list(sampler)
    sampler.set_epoch(1)
    expected = dict.fromkeys(range(10), 12) | dict.fromkeys([*range(10, 30), *range(50, 70)], 1)
    assert Counter(first + list(sampler)) == expected
    assert 0 < sum(index >= 10 for index in first[:20]) < 12

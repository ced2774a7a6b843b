import random
import statistics
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csrun.errors import UserError
from csrun.plan.plan import Region
from csrun.wafer.fabric import FABRICS, TILE_BYTES
from csrun.wafer.placement import memory_bytes, place
from tests.plan.example_regions import bert_large, fc_mnist


def region(flops, state_bytes=0):
    return Region("layer", (), 0, flops, int(state_bytes), 0, 100)


def touch(a, b):
    across = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
    down = min(a.y + a.height, b.y + b.height) - max(a.y, b.y)
    return min(across, down) == 0 < max(across, down)


def assert_sound(regions, placement):
    owners = np.zeros((placement.fabric.height, placement.fabric.width), np.uint8)
    for wanted, got in zip(regions, placement.regions, strict=True):
        tiles = owners[got.y : got.y + got.height, got.x : got.x + got.width]
        assert min(got.x, got.y) >= 0
        assert tiles.size == got.tiles > 0
        assert got.tiles * TILE_BYTES >= memory_bytes(wanted)
        tiles += 1
    assert owners.max() == 1
    assert all(touch(a, b) for a, b in pairwise(placement.regions))
    assert 0 < placement.simulated_samples_per_sec < float("inf")


magnitudes = st.just(0.0) | st.floats(0, 13).map(lambda power: 10**power)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(magnitudes, magnitudes), min_size=1, max_size=80),
    st.sampled_from(list(FABRICS)),
    st.floats(0, 0.9),
)
def test_any_model_with_room_is_placed_soundly(costs, fabric, fullness):
    scale = fullness * FABRICS[fabric].memory_bytes / max(1, sum(size for _, size in costs))
    regions = [region(flops, size * scale) for flops, size in costs]
    assert_sound(regions, place(regions, fabric))


@pytest.mark.parametrize("number", [1, 2, 3, 7, 40, 300, 2000])
def test_area_follows_work_in_sensible_shapes(number):
    generator = random.Random(number)
    regions = [region(generator.uniform(1e6, 5e6)) for _ in range(number)]
    placement = place(regions, "CS-2")
    assert_sound(regions, placement)
    tiles_per_flop = placement.fabric.tiles / sum(r.flops for r in regions)
    assert [r.tiles for r in placement.regions] == pytest.approx(
        [r.flops * tiles_per_flop for r in regions], rel=0.15
    )
    aspects = [max(r.width / r.height, r.height / r.width) for r in placement.regions]
    assert statistics.median(aspects) < 2.5
    assert max(aspects) < 6


def test_light_layers_between_heavy_ones_are_not_slivers():
    regions = bert_large()
    placement = place(regions, "CS-2")
    assert_sound(regions, placement)
    assert max(max(r.width / r.height, r.height / r.width) for r in placement.regions) < 12


@pytest.mark.parametrize("fullness", [0.95, 0.99, 0.999, 1.0])
def test_a_nearly_full_fabric_is_sound_or_refused(fullness):
    regions = [region(n, fullness * FABRICS["CS-2"].memory_bytes / 50) for n in range(50)]
    try:
        assert_sound(regions, place(regions, "CS-2"))
    except UserError as error:
        assert fullness > 0.95
        assert "weight streaming" in str(error)


def test_a_model_that_is_too_large_gets_the_numbers():
    with pytest.raises(UserError, match=r"49,152,000,000 bytes.*37,059,231,744.*weight streaming"):
        place([region(1, 1_000_000 * TILE_BYTES)], "cs-2")


def test_an_unknown_fabric():
    with pytest.raises(UserError, match="CS-1, CS-2, CS-3"):
        place([region(1)], "CS-9")


@pytest.mark.parametrize(("regions", "published"), [(fc_mnist(), 132_000), (bert_large(), 7_300)])
def test_rates_are_near_those_published_for_a_cs2(regions, published):
    assert place(regions, "CS-2").simulated_samples_per_sec == pytest.approx(published, rel=0.1)

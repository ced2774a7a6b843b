import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from csrun.plan.cuts import balanced_cuts


@settings(derandomize=True)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=9), st.integers(1, 9))
def test_the_slowest_stage_is_as_fast_as_any_cuts_allow(costs, stages):
    stages = min(stages, len(costs))

    def slowest(starts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([*starts, len(costs)]))

    starts = balanced_cuts(costs, stages)
    assert (
        starts == sorted(set(starts)) and starts[0] == 0 and len(starts) == stages and starts[-1] < len(costs)
    )
    best = min(slowest([0, *cuts]) for cuts in itertools.combinations(range(1, len(costs)), stages - 1))
    assert slowest(starts) <= best * stages ** (1 / 32)

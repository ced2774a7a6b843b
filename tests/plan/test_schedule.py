from hypothesis import given, settings
from hypothesis import strategies as st

from csrun.plan.schedule import schedule, warmup_forwards


@settings(derandomize=True)
@given(st.integers(1, 8), st.integers(1, 12), st.booleans())
def test_every_schedule_ends_and_bounds_what_a_stage_holds(stages, count, training):
    waiting = [schedule(stage, stages, count, training=training) for stage in range(stages)]
    done = set()
    while any(waiting):
        before = len(done)
        for stage, actions in enumerate(waiting):
            if not actions:
                continue
            backward, index = actions[0]
            source = stage + 1 if backward else stage - 1
            arrived = source in (-1, stages) or (source, backward, index) in done
            if arrived and (not backward or (stage, False, index) in done):
                done.add((stage, *actions.pop(0)))
                held = sum(-1 if back else 1 for owner, back, _ in done if owner == stage)
                assert not training or held <= warmup_forwards(stage, stages)
        assert len(done) > before, "deadlock"
    assert len(done) == stages * count * (1 + training)

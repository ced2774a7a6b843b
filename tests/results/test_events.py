import resource

from csrun.results.events import EventFile
from tests.trainer.toy import scalars


def test_a_write_that_fails_halfway_costs_only_its_own_step(tmp_path, caplog):
    events = EventFile(tmp_path)
    events.add_scalars(1, {"loss": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (events.path.stat().st_size + 9, limits[1]))
    try:
        for step in (2, 3):
            events.add_scalars(step, {"loss": step})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    events.add_scalars(4, {"loss": 4})
    assert scalars(tmp_path) == {"loss": {1: 1, 4: 4}}
    assert caplog.text.count(f"Cannot write {events.path}") == 1

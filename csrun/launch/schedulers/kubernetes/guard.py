"""A small process that deletes an attached job if its launcher is killed, which Kubernetes would not do."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def deleting_if_killed(job_id: str, handle: Mapping[str, str]) -> Iterator[None]:
    """Keep the guard process running during the block."""
    argv = [sys.executable, "-P", "-m", __name__, job_id, json.dumps(handle)]
    silent = subprocess.DEVNULL
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ) as guard:
        try:
            yield
        finally:
            guard.kill()


def main(job_id: str, handle: str) -> None:
    sys.stdin.read()  # returns when the launcher dies
    from csrun.launch.schedulers.kubernetes.api import Cluster

    Cluster(**json.loads(handle)).delete(job_id)


if __name__ == "__main__":
    main(*sys.argv[1:])

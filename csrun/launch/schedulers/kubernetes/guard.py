"""Stops an attached job whose launcher was killed. Kubernetes itself would let it run on."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def guarded(job_id: str, handle: Mapping[str, str]) -> Iterator[None]:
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
    sys.stdin.read()  # ends with the launcher
    from csrun.launch.schedulers.kubernetes.api import Cluster

    Cluster(**json.loads(handle)).delete(job_id)


if __name__ == "__main__":
    main(*sys.argv[1:])

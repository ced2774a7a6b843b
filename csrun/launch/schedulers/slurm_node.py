"""The name under which jobs that were queued by an earlier release start slurm/node.py."""

from csrun.launch.schedulers.slurm.node import main

if __name__ == "__main__":
    raise SystemExit(main())

"""The launchers: from a command line and a site file to a command running in a container.

    entry.py        where the scripts in bin/ start
    cli/            the command lines of csrun_cpu, csrun_wse and `run.py CSX`
    launcher.py     checks a job, records it and starts it
    site/           the administrator's site file and its limits
    job/            a job's description, its record on disk, and the process that supervises it
    schedulers/     where and when a job runs: on this machine, on Slurm or on Kubernetes
    containers/     what a job can see: bubblewrap, Docker, Apptainer and others
    nodes/          how the nodes of one job connect and stop together
    job_init.py     inside the container: the parent process of the job's command
    job_context.py  inside the container: what the command knows about its job
    interpreters/   inside the container: `python`, `python-pt` and `python-ws`
    interpreter.py  `python-ws` as a function, for a model folder's run-appliance.py
    csctl/          the command that lists and manages jobs

Nothing here imports torch or pydantic, so that a launcher starts quickly.

Installed scripts, images, released model folders and jobs that are queued during an upgrade refer to these
paths, so they must not move: entry.py, interpreter.py, interpreters/, job_context.py, job_init.py,
containers/{pod,docker_init,docker_runner}.py, schedulers/slurm/node.py and schedulers/slurm_node.py.
"""

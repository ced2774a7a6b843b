# A site file for one machine. Every key is optional, and the values that are not commented out are the
# defaults. Copy it to /etc/csrun/admin-defaults.yaml, or name it with --admin-defaults.
# `csrun_wse --dry-run true` shows what it does.
version: 1

# Folders that every job sees, at the same path as outside. The working directory is always mounted.
# mount_dirs: [/data, "/software:ro"]

# Folders on every job's PYTHONPATH. They are mounted read-only unless a mount already covers them.
# python_paths: [/software/lib]

# After this many seconds a job gets SIGTERM, and 30 seconds later SIGKILL.
# job_time_sec: 86400

container:
  runtime: auto # bubblewrap where it can run, else host. Name bubblewrap to insist on isolation.
  shm_size: 2g # The most that /dev/shm, where the stages' streams lie, may hold.
  network: true
  env: {} # Jobs start from a clean environment. Add to it here, as in {HF_HOME: /data/hf}.

scheduler:
  kind: local
  # Jobs are planned for tasks_per_node * cpus_per_task cores; without cpus_per_task, for all of them.
  # tasks_per_node: 1 # Also the number of input workers.
  # cpus_per_task: 8

systems:
  fabric: CS-2 # The simulated wafer: CS-1, CS-2 or CS-3.

# A site file for one machine. Every key is optional, and the values that are not commented out are the
# defaults. Copy it to /etc/csrun/admin-defaults.yaml, or name it with --admin-defaults.
# `csrun_wse --dry-run true` shows what it does, and `csctl check` tries it.
version: 1

# Folders that every job sees, at the same path as outside. The working directory is always mounted.
# mount_dirs: [/data, "/software:ro"]

# Folders on every job's PYTHONPATH. They are mounted read-only unless a mount already covers them.
# python_paths: [/software/lib]

# After this many seconds a job gets SIGTERM.
# job_time_sec: 86400

# After SIGTERM, a cancel or the time limit, a job has this long to save before SIGKILL.
grace_sec: 30

# Job records, logs and the queue. By default each user has their own; to share them, make a folder with
# `install -d -m 1777 /var/lib/csrun` and name it here.
# state_dir: /var/lib/csrun

container:
  runtime: auto # bubblewrap where it can run, else host. Name bubblewrap to insist on isolation.
  # image: csrun:latest # With an image, auto means Docker, or Apptainer for a .sif file.
  shm_size: 2g # The most that /dev/shm may hold.
  network: true
  env: {} # Jobs start from a clean environment. Add to it here, as in {HF_HOME: /data/hf}.

scheduler:
  kind: local
  # Jobs are planned for tasks_per_node * cpus_per_task cores; without cpus_per_task, for all of them.
  # tasks_per_node: 1 # Also the number of input workers.
  # cpus_per_task: 8
  gpus: 0 # The default for --gpus.

systems:
  fabric: CS-2 # The simulated wafer: CS-1, CS-2 or CS-3.
  # count: 2 # Jobs wait in order for these. Each takes one, or with `run.py CSX --num_csx N`, N.

# Guard rails, checked before a job is queued. They are not security: users can name another site file.
# limits:
#   allowed_mounts: ["~", /scratch, "/datasets:ro"]
#   max_job_time_sec: 604800
#   max_jobs_per_user: 8

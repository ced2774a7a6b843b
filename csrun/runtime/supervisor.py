from csrun.system.supervisor import Supervisor, WorkerLost  # noqa: F401

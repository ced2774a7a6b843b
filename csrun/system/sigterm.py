from csrun.system.interrupts import Terminated, on_sigterm, terminate  # noqa: F401

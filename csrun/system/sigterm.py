from csrun.system.interrupts import on_sigterm, terminate  # noqa: F401  # ALIAS

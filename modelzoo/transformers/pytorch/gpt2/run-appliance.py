"""`run.py CSX` with the same flags, and with weight streaming unless they or the params name a strategy."""

from pathlib import Path

from csrun.launch.interpreter import run_on_appliance

if __name__ == "__main__":
    run_on_appliance(Path(__file__).with_name("run.py"))

"""The command lines that submit a job: csrun_cpu, csrun_wse and `run.py CSX`."""

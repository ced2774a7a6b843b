"""The settings of a run: run.py's flags, the params file, and their schema."""

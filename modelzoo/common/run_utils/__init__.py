"""The command line of a model folder's run.py."""

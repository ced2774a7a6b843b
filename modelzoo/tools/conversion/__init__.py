"""The parts of convert_checkpoint.py. They are internal."""

"""The internals of the prepare_data.py commands, which turn text into a data set's files."""

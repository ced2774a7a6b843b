"""The internals of the data processors, which turn a data set's files into examples during a run."""

"""Splits a batch into micro-batches, where that can be shown to leave the result as it is."""

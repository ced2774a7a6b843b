"""Splits a batch into micro-batches, where the graph proves that the result stays the same.

Start at `split.py`. To make an op splittable, add a rule to `rules.py`.
"""

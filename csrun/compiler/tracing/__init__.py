"""Tracing: runs a model once, forward and backward, on fake tensors, and records its ops as IR.

Start at `trace.py`, which runs the model. `recorder.py` turns each call of a torch operator into an op.
"""

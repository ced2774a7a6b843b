"""Runs a model once, forward and backward, on tensors without values, and keeps the graph."""

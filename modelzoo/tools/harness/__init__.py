"""The internals of eval_harness.py. They need the `eval` extra."""

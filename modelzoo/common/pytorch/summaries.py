"""`scalar_summary(name, value)` sends a number from a model's `forward` to TensorBoard."""

from csrun.state.summaries import scalar_summary

__all__ = ["scalar_summary"]

"""`scalar_summary(name, value)` sends a number from a model's `forward` to TensorBoard."""

from csrun.model_api.summaries import scalar_summary

__all__ = ["scalar_summary"]

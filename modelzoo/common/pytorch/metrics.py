"""Evaluation metrics: construct one with `name=` in a model, and call it in `forward`."""

from csrun.model_api.metrics import (
    AccuracyMetric,
    CBMetric,
    DeviceOutputs,
    FBetaScoreMetric,
    PerplexityMetric,
)

__all__ = ["AccuracyMetric", "CBMetric", "DeviceOutputs", "FBetaScoreMetric", "PerplexityMetric"]

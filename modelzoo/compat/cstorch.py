"""The module that releases 1.9 and later import as `cstorch`."""

from modelzoo.common.pytorch import amp, metrics
from modelzoo.common.pytorch.cb_model import step_closure, use_cs
from modelzoo.common.pytorch.cbtorch import load, save
from modelzoo.common.pytorch.summaries import scalar_summary as summarize_scalar

__all__ = ["amp", "load", "metrics", "save", "step_closure", "summarize_scalar", "use_cs"]

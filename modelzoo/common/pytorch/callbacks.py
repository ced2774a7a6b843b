"""The base class of the callbacks that `run` takes, and what they are given."""

from csrun.model_api.callbacks import Callback, Run

__all__ = ["Callback", "Run"]

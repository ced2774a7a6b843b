"""Nested state in a file: csrun's and the vendor's HDF5, and what `torch.save` writes."""

from csrun.checkpoint.loading import DamagedCheckpoint, load, load_lazily
from csrun.checkpoint.saving import save

__all__ = ["DamagedCheckpoint", "load", "load_lazily", "save"]

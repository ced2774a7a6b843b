"""Checkpoints. `save` writes nested dicts of tensors as HDF5, and `load` reads those and `torch.save` files.

saving.py and loading.py handle the file, and the *_format.py modules its content. training_state.py says what
a training run saves, and restoring.py puts that back into a model and an optimizer.
"""

from csrun.checkpoint.errors import DamagedCheckpoint
from csrun.checkpoint.loading import load, load_lazily
from csrun.checkpoint.saving import check_savable, save

__all__ = ["DamagedCheckpoint", "check_savable", "load", "load_lazily", "save"]

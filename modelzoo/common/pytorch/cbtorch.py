"""Reading and writing checkpoints: `cbtorch.load(path)` and `cbtorch.save(state, path)`."""

from csrun.checkpoint import load, save

__all__ = ["load", "save"]

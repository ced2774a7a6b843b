"""Reading and writing checkpoints: `cbtorch.load(path)` and `cbtorch.save(state, path)`."""

from csrun.state.checkpoint import load, save

__all__ = ["load", "save"]

"""The Cerebras workflow without a wafer."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

__version__ = "0.1.0"

_Model = TypeVar("_Model", bound="nn.Module")


def compile(model: _Model) -> _Model:
    """Make the model's calls run on csrun's pipeline, and return the same model.

    A call that returns its loss is compiled, with its backward pass. Any other call, and anything that cannot
    be compiled, runs in plain PyTorch. The results are plain PyTorch's, apart from dropout's masks.

    Example:
        model = csrun.compile(model)
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    Raises:
        TypeError: If `model` is not a torch.nn.Module.
    """
    from csrun.own_loop.router import install  # the launchers import csrun, and must start without torch

    install(model)
    return model

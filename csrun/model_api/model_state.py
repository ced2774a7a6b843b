"""What a model keeps from batch to batch: its tensors, and its training mode."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import nn

_kept_in_eval: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def named_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's dense parameters and buffers. A tied tensor appears once, under its first name."""
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in named if tensor.layout is torch.strided}


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in model.modules())


def set_mode(model: nn.Module, training: bool) -> None:
    """Like `model.train(training)`, but a submodule that was built frozen and in eval mode stays so."""
    if model not in _kept_in_eval:  # only now, since an evaluation puts every submodule in eval mode
        _kept_in_eval[model] = list(_frozen_in_eval(model, ""))
    model.train(training)
    for name in _kept_in_eval[model]:
        model.get_submodule(name).eval()


def _frozen_in_eval(module: nn.Module, prefix: str) -> Iterator[str]:
    """Frozen layers inside a larger part in eval mode do not count: `from_pretrained` returns a model so."""
    for name, child in module.named_children() if module.training else ():
        weights = list(child.parameters())
        if not child.training and weights and not any(weight.requires_grad for weight in weights):
            yield prefix + name
        yield from _frozen_in_eval(child, f"{prefix}{name}.")

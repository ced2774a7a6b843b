"""Intercepts a model's calls, and sends each to the pipeline or to plain PyTorch."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from csrun.executors.guarded import Declined
from csrun.model_api.model_call import find_loss
from csrun.own_loop.compiled_call import CompiledCalls
from csrun.system import torch_private

MAX_PIPELINES = 4  # for one model: training, evaluation, and other sets of frozen weights


def install(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"csrun.compile needs a torch.nn.Module, but it got {type(model).__name__}.")
    # A Lightning module's `training_step` may call the inner model, and never the module itself.
    inner = list(model.children()) if hasattr(model, "training_step") else []
    said: set[str] = set()
    for module in [model, *(child for child in inner if list(child.parameters()))]:
        torch_private.intercept_calls(module, Router(module, said).call)


class Router:
    """Keeps a pipeline for each way in which the script calls the model.

    `said` holds the topics of the lines that have been printed. Each is printed once.
    """

    def __init__(self, model: nn.Module, said: set[str]) -> None:
        self._model, self._said = model, said
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._returns_loss: dict[Hashable, bool] = {}  # by the kind of call
        self._pipelines: OrderedDict[Hashable, CompiledCalls] = OrderedDict()  # the least recently used first
        self._evicted: set[Hashable] = set()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        given = frozenset(key for key, value in [*enumerate(args), *kwargs.items()] if value is not None)
        kind = torch.is_grad_enabled(), given
        # Most calls without gradients have no loss, as in `generate`. Running one is quicker than tracing it.
        is_worth_trying = self._returns_loss.get(kind, torch.is_grad_enabled())
        reason = None
        if is_worth_trying and self._may_compile() and self._lock.acquire(blocking=False):
            try:
                calls = self._pipeline_for(kind)
                output = calls.run(args, kwargs)
                self._say("compiled", calls.summary)
                return output
            except Declined as declined:
                reason = str(declined)
            finally:
                self._lock.release()
        output = torch_private.call_plainly(self._model, *args, **kwargs)
        if reason or (kind not in self._returns_loss and not torch_private.is_transforming()):
            self._returns_loss[kind] = find_loss(output) is not None
        if reason:  # only now, so that a model with a bug shows just its own exception
            self._explain(reason, returns_loss=self._returns_loss[kind])
        return output

    def _may_compile(self) -> bool:
        """The workers belong to one process. A lazy module gets its weights in its first call."""
        return (
            os.getpid() == self._pid
            and not torch_private.is_transforming()
            and not any(map(nn.parameter.is_lazy, self._model.parameters()))
        )

    def _pipeline_for(self, kind: Hashable) -> CompiledCalls:
        model = self._model
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        modes = tuple(module.training for module in model.modules())
        key = kind, autocast, modes, tuple(weight.requires_grad for weight in model.parameters())
        if key not in self._pipelines:
            if len(self._pipelines) == MAX_PIPELINES:
                oldest = next(iter(self._pipelines))
                if key in self._evicted:  # the script goes round them, and each turn would compile again
                    raise Declined(f"It is called in more than {MAX_PIPELINES} different modes.")
                self._evicted.add(oldest)
                self._pipelines.pop(oldest).close()
            self._pipelines[key] = CompiledCalls(model, autocast, wants_gradients=torch.is_grad_enabled())
        self._pipelines.move_to_end(key)
        return self._pipelines[key]

    def _explain(self, reason: str, *, returns_loss: bool) -> None:
        name = type(self._model).__name__
        if returns_loss:
            self._say("declined", f"plain PyTorch runs some calls of {name}, with no speed-up. {reason}")
        else:
            self._say(
                "no loss",
                f"{name} returns no loss, so plain PyTorch runs it. To have it compiled, compute the loss in "
                "its forward and return it.",
            )

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            print(f"csrun: {text}", file=sys.stderr, flush=True)

"""Repeats a compiled call in plain PyTorch, for an output or a gradient that the pipeline did not compute."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from csrun.compiler.tracing.python_state import Snapshot
from csrun.compiler.tracing.schemas import named_arguments, new_rng_id
from csrun.compiler.tracing.traced_run import TRACE_SEED
from csrun.data.batch_layout import Layout, put_together
from csrun.model_api.host_calls import divert_host_calls
from csrun.own_loop.call_module import CallModule, split_output
from csrun.runtime.ops import basic, dropout
from csrun.system import torch_private
from csrun.system.threads import TRACING_LOCK, patched_in_this_thread
from csrun.system.torch_private import TorchDispatchMode


@dataclass(frozen=True)
class Replay:
    """What a call depended on, apart from the values of the model's tensors.

    An output is known by its index among the tensors that the model returned.
    """

    module: CallModule
    layout: Layout
    inputs: list[Tensor]
    python_state: Snapshot
    overwritten: dict[str, Tensor]  # the buffers that the call changed, as they were before it
    autocast: torch.dtype | None
    wants_gradients: bool
    seed: int  # of the dropout masks

    def outputs(self, state: dict[str, Tensor]) -> list[Tensor]:
        """Compute all outputs from the weights and buffers that the call had."""
        with self._running(state) as outputs:
            return [output.detach() for output in outputs]

    def gradients(
        self, weights: Mapping[str, Tensor], incoming: dict[int, Tensor], watched: list[int]
    ) -> tuple[Sequence[Tensor | None], dict[int, Tensor]]:
        """Backpropagate from some outputs. Return the gradients of the weights and of the watched outputs."""
        creates_graph = torch.is_grad_enabled()
        # The script's hooks on the weights must not run here, and no weight may get a `.grad`.
        copies = {
            name: weight.view_as(weight) if creates_graph else weight.detach().requires_grad_(name in weights)
            for name, weight in self.module.named_parameters()
        }
        with self._running(copies) as outputs:
            roots, seeds = [outputs[index] for index in incoming], list(incoming.values())
            targets = [*(copies[name] for name in weights), *(outputs[index] for index in watched)]
            if creates_graph or watched:
                found = torch.autograd.grad(
                    roots, targets, seeds, create_graph=creates_graph, allow_unused=True
                )
            else:  # reentrant checkpointing supports only this
                torch.autograd.backward(roots, seeds)
                found = tuple(target.grad for target in targets)  # type: ignore[misc]
        of_outputs = zip(watched, found[len(weights) :], strict=True)
        return found[: len(weights)], {index: each for index, each in of_outputs if each is not None}

    @contextmanager
    def _running(self, state: dict[str, Tensor]) -> Iterator[list[Tensor]]:
        """Run the forward pass. The model stays as it was then until the block ends, for a backward pass."""
        with (
            TRACING_LOCK,
            torch.inference_mode(False),
            torch.set_grad_enabled(self.wants_gradients),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
            self.python_state.reverted(),
            torch_private.with_tensors(
                self.module, state | {k: v.clone() for k, v in self.overwritten.items()}
            ),
            divert_host_calls(lambda _: None),
            patched_in_this_thread(builtins, "print", lambda *args, **kwargs: None),
            _CompiledDropout(self.seed),
        ):
            torch.default_generator.manual_seed(TRACE_SEED)
            inputs = iter(self.inputs)
            with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                returned = self.module.call_model(put_together(self.layout, lambda _: next(inputs).clone()))
            yield split_output(returned)[0]


class _CompiledDropout(TorchDispatchMode):
    """Gives dropout the masks that it had in the stage programs. See passes/keyed_dropout.py."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        named = named_arguments(func, args, kwargs) if is_random else {}
        if (rng_id := new_rng_id(func, named)) is None:
            return func(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):  # the next op's id must not depend on this op's draws
            basic.reseed(self._seed, rng_id, 0)
            if func is not torch.ops.aten.bernoulli_.float or not args[0].dim():
                return func(*args, **kwargs)
            return args[0].copy_(dropout.draw_mask(args[0].shape, named["p"]))

"""Which layer and which line of the model an op comes from."""

import bisect
import itertools
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch
from torch import nn

import csrun
from csrun.compiler.ir.graph import Op, Origin, Phase
from csrun.system import torch_private

_PLUMBING = (
    *(f"{Path(package.__file__ or '').parent}/" for package in (torch, csrun)),
    "<",  # frozen and generated modules
)
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


def is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING)


def place_of(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line outside torch and, if that is a library's, the user's line that led there."""
    library = None
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_run_model":
            break
        if is_plumbing(file):
            continue
        if not file.startswith(_LIBRARIES):
            return f"{library} (from {file}:{line})" if library else f"{file}:{line}"
        library = library or f"{file}:{line}"
    return library or "the model's forward"


class Origins:
    def __init__(self, model: nn.Module) -> None:
        self.phase = Phase.FORWARD
        self._names = {module: name or type(model).__name__ for name, module in model.named_modules()}
        self._calls = itertools.count(1)
        self._stack = [(self._names[model], 0)]
        self._forward: list[tuple[int, Op]] = []  # with the number of the newest autograd node

    @contextmanager
    def following_layers(self) -> Iterator[None]:
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def locate(self) -> Origin:
        if forward := self._differentiated():
            return forward.origin
        return Origin(*self._stack[-1], place_of(traceback.walk_stack(sys._getframe())))

    def note(self, op: Op) -> None:
        op.phase, op.forward = self.phase, self._differentiated()
        if self.phase is Phase.FORWARD:
            self._forward.append((torch_private.next_autograd_sequence_number() - 1, op))

    def _differentiated(self) -> Op | None:
        number = torch_private.current_autograd_sequence_number()
        if number is None or self.phase is Phase.FORWARD or not self._forward:
            return None
        index = bisect.bisect_left(self._forward, number, key=lambda entry: entry[0])
        return self._forward[min(index, len(self._forward) - 1)][1]

    def _enter(self, module: nn.Module, *_: object) -> None:
        name = self._names.get(module)
        self._stack.append((name, next(self._calls)) if name else self._stack[-1])

    def _leave(self, *_: object) -> None:
        self._stack.pop()

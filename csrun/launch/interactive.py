"""Tell a shell or an editor from a command that only prints."""

import itertools
import os
import re
from collections.abc import Sequence

_PROMPTS = re.compile(r"(ba|da|z|k|c|tc|fi)?sh|i?python[-.\w]*")
_FULL_SCREEN = {"emacs", "htop", "less", "man", "more", "nano", "screen", "tmux", "top", "vi", "vim", "watch"}


def is_session(command: Sequence[str]) -> bool:
    """Whether a person will work in this command, which then needs the terminal itself."""
    if not (os.isatty(0) and os.isatty(1)):
        return False
    words = list(itertools.dropwhile(lambda word: word == "env" or "=" in word, command)) or [""]
    name, arguments = words[0].rpartition("/")[2], words[1:]
    has_no_script = "-i" in arguments or all(word.startswith("-") for word in arguments)
    return name in _FULL_SCREEN or (bool(_PROMPTS.fullmatch(name)) and has_no_script)

"""An argument parser that tolerates the ways in which people type and paste flags."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from csrun.errors import UserError
from csrun.user_input.messages import did_you_mean

# Unicode hyphens, dashes and the minus sign, which web pages and word processors substitute for - and --.
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_FLAG = re.compile(rf"([-{_DASHES}]+[A-Za-z][-\w{_DASHES}]*)(=.*)?", re.DOTALL)


class FlagParser(argparse.ArgumentParser):
    """An ArgumentParser that treats `-`, `_` and Unicode dashes in a flag's name as the same.

    So --max_steps, --max-steps and -max_steps are one flag. Abbreviations are not accepted, and mistakes
    raise UserError instead of exiting.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        return super().parse_known_args([*map(self._respell, words[:end]), *words[end:]], namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            self._refuse(unknown[0])
        return parsed

    def parse_before_command(self, words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """Parse the leading flags, and return them with the remaining words, which are left unchanged.

        Each flag may take at most one value.
        """
        end = 0
        while end < len(words) and _FLAG.fullmatch(words[end]):
            action = self._option_string_actions.get(self._respell(words[end]))
            end += 2 if action and action.nargs != 0 else 1
        command = list(words[end:])
        return self.parse_args(words[:end]), command[1:] if command[:1] == ["--"] else command

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ")
        raise UserError(f"{message[:1].upper()}{message[1:].rstrip('.')}. See {self.prog} --help.")

    def _respell(self, word: str) -> str:
        """If the word is a known flag, return it with its declared spelling. Its value is not changed."""
        match = _FLAG.fullmatch(word)
        if not match or match[1] in self._option_string_actions:
            return word
        for flag in self._option_string_actions:
            if _name_of(flag) == _name_of(match[1]):
                return flag + (match[2] or "")
        if len(match[1]) > 2 and word[:2] in self._option_string_actions and "_" in match[1]:
            self._refuse(word)  # argparse would read -max_stps as -m ax_stps
        return word if word[0] == "-" else "--" + word.lstrip(_DASHES + "-")

    def _refuse(self, word: str) -> NoReturn:
        flag = word.partition("=")[0]
        what = f"Unknown flag {flag}." if _FLAG.fullmatch(word) else f"Unexpected argument {word!r}."
        raise UserError(
            what + (did_you_mean(flag, self._option_string_actions) or f" See {self.prog} --help.")
        )


def _name_of(flag: str) -> str:
    return re.sub(f"[-{_DASHES}]", "_", flag).lstrip("_")

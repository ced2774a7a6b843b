"""Vocabulary files, which have one token per line, and BERT's WordPiece tokenizer."""

import logging
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from csrun.errors import UserError
from csrun.user_input.files import expanded

from .text_lines import read_lines

log = logging.getLogger(__name__)

CONTINUATION_PREFIX = "##"  # marks a token that continues a word
SENTINEL = re.compile(r"<extra_id_\d+>")  # stands for a masked span in T5
MAX_WORD_LENGTH = 100
MAX_COUNTED_WORDS = 1 << 20
_IDEOGRAPHS = (
    range(0x3400, 0x4DC0),
    range(0x4E00, 0xA000),
    range(0xF900, 0xFB00),
    range(0x20000, 0x2A6E0),
    range(0x2A700, 0x2CEB0),
    range(0x2F800, 0x2FA20),
)


class Vocabulary:
    """A list of tokens, in which a token's id is its index. `source` names the vocabulary in messages."""

    def __init__(self, tokens: Sequence[str], source: str = "The vocabulary") -> None:
        self.tokens, self.source = list(tokens), source
        self.ids = {token: number for number, token in enumerate(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def special_id(self, *names: str) -> int:
        """Return the id of the first of `names` that is present, in upper or lower case, or raise."""
        for name in (*names, *map(str.swapcase, names)):
            if name in self.ids:
                return self.ids[name]
        raise UserError(f"{self.source} has no line {' or '.join(names)}. It should list one token a line.")

    def word_pieces(self, text: str, lower: bool, unknown: str = "[UNK]") -> list[str]:
        return [piece for word in split_words(text, lower) for piece in self._split_word(word) or [unknown]]

    def _split_word(self, word: str) -> list[str] | None:
        """Split a word by greedy longest match. Return None if the vocabulary cannot spell it."""
        if len(word) > MAX_WORD_LENGTH:
            return None
        pieces: list[str] = []
        while word:
            prefix = CONTINUATION_PREFIX if pieces else ""
            end = next((end for end in range(len(word), 0, -1) if prefix + word[:end] in self.ids), None)
            if end is None:
                return None
            pieces.append(prefix + word[:end])
            word = word[end:]
        return pieces

    def save(self, path: Path) -> None:
        path.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")


class TokenLookup:
    """Maps tokens to ids. With `lower`, the match ignores case and prefers a lower-case entry."""

    def __init__(self, vocabulary: Vocabulary, unknown: int, lower: bool) -> None:
        lowered = {token.lower(): number for token, number in vocabulary.ids.items() if lower}
        self._ids, self._unknown, self._lower = lowered | vocabulary.ids, unknown, lower

    def __call__(self, tokens: Sequence[str]) -> list[int]:
        return [self._ids.get(token.lower() if self._lower else token, self._unknown) for token in tokens]


def read_vocabulary(file: str | Path, model_size: int | None = None) -> Vocabulary:
    """Read a vocabulary file. Text after a tab, such as SentencePiece's score, is ignored."""
    path = expanded(file)
    tokens: list[str] = []
    for line in read_lines(path):
        if line.number != len(tokens) + 1:
            raise UserError(
                f"{path}, line {len(tokens) + 1} is empty, so the ids of the tokens after it are in doubt. "
                "Remove the line, or put a token such as [unused] on it."
            )
        token = line.text.strip(" \t").partition("\t")[0]
        if " " in token:
            raise UserError(f"{line.where} should hold one token, with no space: {line.text!r:.80}")
        tokens.append(token)
    if not tokens:
        raise UserError(f"{path} is empty. It should list one token a line.")
    if model_size and len(tokens) > model_size:
        raise UserError(
            f"{path} has {len(tokens)} tokens, but model.vocab_size is {model_size}. Raise it, or name the "
            "vocabulary that the model was made for."
        )
    vocabulary = Vocabulary(tokens, str(path))
    if repeated := [token for number, token in enumerate(tokens) if vocabulary.ids[token] != number]:
        last = vocabulary.ids[repeated[0]] + 1
        log.warning("%s, line %d repeats %r. A token gets the id of its last line.", path, last, repeated[0])
    return vocabulary


def count_trailing_sentinels(tokens: Sequence[str]) -> int:
    """Count the sentinels at the end of a vocabulary, which is where Hugging Face lists them."""
    return len(list(takewhile(SENTINEL.fullmatch, reversed(tokens))))


def build_vocabulary(texts: Iterable[str], size: int, lower: bool, special: Sequence[str]) -> Vocabulary:
    """Build a vocabulary of at most `size` tokens: `special`, single characters, then frequent words."""
    words: Counter[str] = Counter()
    for text in texts:
        words.update(word for word in split_words(text, lower) if len(word) <= MAX_WORD_LENGTH)
        if len(words) > MAX_COUNTED_WORDS:
            words = Counter(dict(words.most_common(MAX_COUNTED_WORDS // 2)))
    letters: Counter[str] = Counter()
    for word, count in words.items():
        for position, letter in enumerate(word):
            letters[CONTINUATION_PREFIX + letter if position else letter] += count
    ranked = [token for token, _ in (*letters.most_common(size // 2), *words.most_common())]
    return Vocabulary(list(dict.fromkeys([*special, *ranked]))[:size])


def split_words(text: str, lower: bool) -> list[str]:
    """Split into words, punctuation marks and Chinese characters, as BERT does. `lower` removes accents."""
    if lower:
        text = unicodedata.normalize("NFD", text)
    return "".join(_normalize_character(character, lower) for character in text).split()


@cache
def _normalize_character(character: str, lower: bool) -> str:
    """Drop a control character, and put spaces around a character that is a word by itself."""
    category = unicodedata.category(character)
    if character in "\t\n\r":
        return " "
    if category in ("Cc", "Cf", "Co") or character == "\ufffd" or (lower and category == "Mn"):
        return ""
    if category[0] == "P" or character in string.punctuation or any(ord(character) in r for r in _IDEOGRAPHS):
        return f" {character} "
    return character.lower() if lower else character

"""Tokenizers: bytes, which need no library, and those of Hugging Face."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.messages import first_line

from .documents import TextChunk

CONTEXT_LENGTH = 2048  # characters on each side of a piece, which decide its first and last tokens


class Piece(NamedTuple):
    """A chunk of a document, with the text around it."""

    before: str
    text: str
    after: str


def with_context(chunks: Iterable[TextChunk]) -> Iterator[Piece]:
    before, text = "", None
    for chunk in chunks:
        if text is not None or chunk is None:  # an empty document is one empty piece
            yield Piece(before, text or "", (chunk or "")[:CONTEXT_LENGTH])
        before, text = "" if chunk is None else (before + (text or ""))[-CONTEXT_LENGTH:], chunk


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], Sequence[int] | np.ndarray]  # without special tokens
    decode: Callable[[Sequence[int]], str]  # leaves out special tokens
    vocab_size: int
    eos_id: int
    tokens: dict[int, str] | None = None  # each id's string; None for the byte tokenizer
    loaded: Any = None  # the Hugging Face tokenizer
    start_ids: Sequence[int] = ()  # the special tokens that it puts before a text, and after it
    end_ids: Sequence[int] = ()

    @property
    def pad_id(self) -> int:
        own = getattr(self.loaded, "pad_token_id", None)
        return self.eos_id if own is None else own

    @property
    def document_end_ids(self) -> Sequence[int]:
        return self.end_ids if self.eos_id in self.end_ids else [*self.end_ids, self.eos_id]

    def encode_piece(self, piece: Piece) -> np.ndarray:
        """Return the piece's share of the tokens of its whole document."""
        before, text, after = piece
        if (before or after) and self.loaded and self.loaded.is_fast:
            ids, spans = self.encode_with_spans(before + text + after)
            starts = spans[:, 0] - len(before)
            ids = ids[(starts >= 0) & ((starts < len(text)) | (not after))]
        else:
            ids = np.asarray(self.encode(text))
        parts = [() if before else self.start_ids, ids, () if after else self.document_end_ids]
        return np.concatenate([np.asarray(part, np.int32) for part in parts])

    def encode_with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and for each the start and the end of its characters."""
        if not self.loaded:
            ids = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
            starts = np.cumsum(ids >> 6 != 2) - 1  # a character's later bytes start with the bits 10
            return ids, np.stack([starts, starts + 1], 1)
        if not self.loaded.is_fast:
            raise UserError(
                f"{self.loaded.name_or_path} has no fast tokenizer, which is needed to find the answers."
            )
        found = self.loaded(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return np.array(found["input_ids"], np.int32), np.array(found["offset_mapping"], int).reshape(-1, 2)

    def show(self, ids: Sequence[int]) -> str:
        """Like `decode`, with the special tokens."""
        if self.loaded:
            return str(self.loaded.decode(list(ids)))
        return b"".join(bytes([id]) if id < 256 else b"<end>" for id in ids).decode(errors="replace")


def load_tokenizer(name: str) -> Tokenizer:
    if name.lower() == "bytes":
        return Tokenizer(
            lambda text: np.frombuffer(text.encode(), np.uint8),
            lambda ids: bytes(token for token in ids if token < 256).decode(errors="replace"),
            vocab_size=257,
            eos_id=256,
        )
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UserError(
            f"--tokenizer {name} needs transformers. Install csrun's hf extra, or use --tokenizer bytes."
        ) from None
    try:
        loaded = AutoTokenizer.from_pretrained(str(expanded(name)), trust_remote_code=False)
    except Exception as error:  # the hub client and the tokenizer libraries raise many exception types
        cause = first_line(error)
        raise UserError(
            f"Cannot load the tokenizer {name}: {cause}\nGive a name on the Hugging Face hub, a folder "
            "written by save_pretrained, or bytes."
        ) from None
    return from_hugging_face(loaded, name)


def from_hugging_face(loaded: Any, name: str) -> Tokenizer:
    if len(loaded) <= len(loaded.all_special_ids):
        raise UserError(f"The tokenizer {name} has no vocabulary. Its folder should hold tokenizer.json.")
    eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos_id is None:
        raise UserError(f"The tokenizer {name} has no token to end a document. Set its eos_token.")
    tokens = {number: token for token, number in loaded.get_vocab().items()}
    bare, whole = loaded.encode("a", add_special_tokens=False), loaded.encode("a")
    start = next((n for n in range(len(whole)) if whole[n : n + len(bare)] == bare), 0)
    return Tokenizer(
        lambda text: loaded.encode(text, add_special_tokens=False, verbose=False),
        lambda ids: str(loaded.decode(list(ids), skip_special_tokens=True)),
        vocab_size=max(tokens) + 1,
        eos_id=eos_id,
        tokens=tokens,
        loaded=loaded,
        start_ids=whole[:start],
        end_ids=whole[start + len(bare) :],
    )

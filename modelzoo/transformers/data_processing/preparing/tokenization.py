"""Tokenizes text, and packs the token ids into GPT's examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from csrun.errors import UserError
from csrun.user_input.files import expanded

from .documents import TextChunk


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], Sequence[int] | np.ndarray]
    decode: Callable[[Sequence[int]], str]  # leaves out special tokens
    vocab_size: int
    eos_id: int
    tokens: dict[int, str] | None = None  # each id's string; None for the byte tokenizer

    def __call__(self, chunks: Sequence[TextChunk]) -> np.ndarray:
        ids = [[self.eos_id] if chunk is None else self.encode(chunk) for chunk in chunks]
        return np.concatenate([np.asarray(part, np.int32) for part in ids])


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
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the tokenizer {name}: {cause}\nGive a name on the Hugging Face hub, a folder "
            "written by save_pretrained, or bytes."
        ) from None
    if len(loaded) <= len(loaded.all_special_ids):
        raise UserError(f"The tokenizer {name} has no vocabulary. Its folder should hold tokenizer.json.")
    eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos_id is None:
        raise UserError(f"The tokenizer {name} has no token to end a document. Set its eos_token.")
    tokens = {number: token for token, number in loaded.get_vocab().items()}
    return Tokenizer(
        lambda text: loaded.encode(text, add_special_tokens=False, verbose=False),
        lambda ids: str(loaded.decode(list(ids), skip_special_tokens=True)),
        vocab_size=max(tokens) + 1,
        eos_id=eos_id,
        tokens=tokens,
    )


def pack(id_arrays: Iterable[np.ndarray], length: int, pad_id: int) -> Iterator[np.ndarray]:
    """Join the ids and cut them into examples, so that every token but the first is a label exactly once."""
    tokens = np.empty(0, np.int32)
    for ids in id_arrays:
        tokens = np.concatenate([tokens, ids])
        if len(tokens) > length:
            end = (len(tokens) - 1) // length * length
            yield _examples(tokens[: end + 1], end, length)
            tokens = tokens[end:]
    if len(tokens) > 1:
        padded = np.pad(tokens, (0, length + 1 - len(tokens)), constant_values=pad_id)
        yield _examples(padded, len(tokens) - 1, length)


def _examples(tokens: np.ndarray, num_real: int, length: int) -> np.ndarray:
    mask = np.arange(len(tokens) - 1) < num_real
    return np.stack([row.reshape(-1, length) for row in (tokens[:-1], mask, tokens[1:])], axis=1)

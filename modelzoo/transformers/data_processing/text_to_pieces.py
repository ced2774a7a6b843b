"""Turn text or JSON Lines files, plain or gzipped, into word pieces and a vocabulary for pre-training T5."""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import chain
from pathlib import Path

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser

from .hdf5_layout import PARAMS_FILE
from .preparing.command_line import Corpus, add_corpus_flags, group_chunks, run_tool
from .preparing.documents import TextChunk
from .preparing.output_dir import VOCABULARY_FILE, in_every_split, replacing, split_names
from .preparing.tokenization import Tokenizer, load_tokenizer
from .preparing.workers import ForkedPool
from .reading.meta_file import META_FILE, write_data_params, write_meta
from .reading.vocabulary import Vocabulary, count_trailing_sentinels

SPECIAL = ("<pad>", "</s>", "<unk>")
TEXT_FILE = "text.pieces"  # not .txt, or a later run would read it as input
BLOCK_TOKENS = 2048  # tokens go to the train or the eval split in blocks of this size
MAX_LINE_TOKENS = 1 << 16
_OUTPUT_FILES = [*in_every_split(META_FILE, TEXT_FILE, PARAMS_FILE), VOCABULARY_FILE]
_UNWRITABLE = re.compile(r"[\s\0\ufeff]")

TokenChunk = list[str] | None  # part of a document; None marks its end


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    corpus = Corpus(options)
    output_dir, splits = options.output_dir, split_names(options.eval_fraction)
    tokenizer = load_tokenizer(options.tokenizer)
    encode, (token_strings, vocabulary) = tokenizer.encode, _token_strings(tokenizer)

    def tokenize(texts: Sequence[TextChunk]) -> list[TokenChunk]:
        return [None if text is None else [token_strings[token] for token in encode(text)] for text in texts]

    with (
        ForkedPool(options.processes, tokenize) as workers,
        replacing(output_dir, _OUTPUT_FILES, options.force) as staging,
        corpus.read() as chunks,
        ExitStack() as stack,
    ):
        files = [stack.enter_context(closing(_TokenFile(staging / name))) for name in splits]
        groups = workers.map(tokenize, group_chunks(chunks))
        _distribute(chain.from_iterable(groups), files, options.eval_fraction)
        for name, file in zip(splits, files, strict=True):
            if not file.num_tokens:
                raise UserError(
                    f"There is too little text: {output_dir / name} would get none. Give more"
                    f"{', or change --eval_fraction' if name else ''}."
                )
            file.finish(tokenizer=options.tokenizer, vocab_size=len(vocabulary))
        vocabulary.save(staging / VOCABULARY_FILE)
    for name, file in zip(splits, files, strict=True):
        print(f"Wrote {file.num_tokens:,} word pieces to {output_dir / name}")
    print(f"The vocabulary is {output_dir / VOCABULARY_FILE}")
    print(f"The model needs a src_vocab_size of at least {len(vocabulary)}")


def _token_strings(tokenizer: Tokenizer) -> tuple[list[str], Vocabulary]:
    """Return the string to write for each token id, and the vocabulary, which leaves out the sentinels."""
    if (tokens := tokenizer.tokens) is None:
        token_strings = [chr(byte) if 32 < byte < 127 else _escaped(chr(byte)) for byte in range(256)]
        token_strings[ord(" ")] = "▁"
        return token_strings, Vocabulary([*SPECIAL, *token_strings])
    token_strings = [
        _UNWRITABLE.sub(lambda found: _escaped(found[0]), tokens.get(number) or f"<unused_{number}>")
        for number in range(tokenizer.vocab_size)
    ]
    listed = token_strings[: len(token_strings) - count_trailing_sentinels(token_strings)]
    return token_strings, Vocabulary([*listed, *(token for token in SPECIAL if token not in listed)])


def _escaped(character: str) -> str:
    return f"<0x{ord(character):02X}>"


class _TokenFile:
    """Writes one split: a file of space-separated tokens with one document per line, and its meta.dat."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._file = (folder / TEXT_FILE).open("w", encoding="utf-8")
        self.lines = self.num_tokens = self._line_length = 0

    def add(self, tokens: Sequence[str]) -> None:
        if self._line_length + len(tokens) > MAX_LINE_TOKENS:
            self.end_line()
        if self._line_length:
            self._file.write(" ")
        self._file.write(" ".join(tokens))
        self.num_tokens += len(tokens)
        self._line_length += len(tokens)

    def end_line(self) -> None:
        if self._line_length:
            self._file.write("\n")
            self.lines, self._line_length = self.lines + 1, 0

    def finish(self, **fields: object) -> None:
        self.end_line()
        write_data_params(self._folder, **fields, n_tokens=self.num_tokens)
        write_meta(self._folder, {TEXT_FILE: self.lines})

    def close(self) -> None:
        self._file.close()


def _distribute(chunks: Iterable[TokenChunk], files: Sequence[_TokenFile], eval_fraction: Fraction) -> None:
    """Send a block to the eval file whenever that file is below its fraction of the tokens.

    The line ends when the file changes, so that every line is contiguous text.
    """
    last = files[0]
    for block in _blocks(chunks):
        if block is None:
            last.end_line()
            continue
        total = sum(file.num_tokens for file in files) + len(block)
        file = files[-1] if files[-1].num_tokens + len(block) / 2 < eval_fraction * total else files[0]
        if file is not last:
            last.end_line()
        file.add(block)
        last = file


def _blocks(chunks: Iterable[TokenChunk]) -> Iterator[TokenChunk]:
    for chunk in chunks:
        if chunk is None:
            yield None
        else:
            yield from (chunk[at : at + BLOCK_TOKENS] for at in range(0, len(chunk), BLOCK_TOKENS))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    add_corpus_flags(parser)
    parser.add_argument("--tokenizer", default="bytes", help="a Hugging Face name or folder; default: bytes")
    return parser.parse_args(arguments)

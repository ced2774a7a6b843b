"""Turn text or JSON Lines files, plain or gzipped, into word pieces and a vocabulary for pre-training T5."""

import argparse
import re
from collections.abc import Sequence

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.flags import FlagParser
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE
from modelzoo.transformers.data_processing.preparing.command_line import (
    add_corpus_flags,
    find_input_files,
    group_chunks,
    progress_bar,
    run_tool,
)
from modelzoo.transformers.data_processing.preparing.documents import DocumentReader, TextChunk
from modelzoo.transformers.data_processing.preparing.output_dir import (
    VOCABULARY_FILE,
    in_every_split,
    replacing,
    split_names,
)
from modelzoo.transformers.data_processing.preparing.t5_writer import TEXT_FILE, TokenChunk, write_tokens
from modelzoo.transformers.data_processing.preparing.tokenization import Tokenizer, load_tokenizer
from modelzoo.transformers.data_processing.preparing.workers import ForkedPool
from modelzoo.transformers.data_processing.reading.meta_file import META_FILE, write_data_params
from modelzoo.transformers.data_processing.reading.t5_vocabulary import count_trailing_sentinels
from modelzoo.transformers.data_processing.reading.vocabulary import Vocabulary

SPECIAL = ("<pad>", "</s>", "<unk>")
_OUTPUT_FILES = [*in_every_split(META_FILE, TEXT_FILE, PARAMS_FILE), VOCABULARY_FILE]
_UNWRITABLE = re.compile(r"[\s\0\ufeff]")


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    files, size = find_input_files(options.inputs)
    reader = DocumentReader(options.format, options.jsonl_key, options.encoding)
    output_dir = expanded(options.output_dir)
    splits = split_names(options.eval_fraction)
    tokenizer = load_tokenizer(options.tokenizer)
    encode, (token_strings, vocabulary) = tokenizer.encode, _token_strings(tokenizer)

    def tokenize(texts: Sequence[TextChunk]) -> list[TokenChunk]:
        return [None if text is None else [token_strings[token] for token in encode(text)] for text in texts]

    with (
        ForkedPool(options.processes, tokenize) as workers,
        replacing(output_dir, _OUTPUT_FILES, options.force) as staging,
        progress_bar(size) as advance,
    ):
        groups = workers.map(
            tokenize, group_chunks(text for path in files for text in reader.chunks(path, advance))
        )
        chunks = (chunk for group in groups for chunk in group)
        totals = write_tokens(chunks, [staging / name for name in splits], options.eval_fraction)
        for name, total in zip(splits, totals, strict=True):
            if not total:
                raise UserError(
                    f"There is too little text: {output_dir / name} would get none. Give more"
                    f"{', or change --eval_fraction' if name else ''}."
                )
            write_data_params(
                staging / name, tokenizer=options.tokenizer, vocab_size=len(vocabulary), n_tokens=total
            )
        vocabulary.save(staging / VOCABULARY_FILE)
    for name, total in zip(splits, totals, strict=True):
        print(f"Wrote {total:,} word pieces to {output_dir / name}")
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


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    add_corpus_flags(parser)
    parser.add_argument("--tokenizer", default="bytes", help="a Hugging Face name or folder; default: bytes")
    return parser.parse_args(arguments)

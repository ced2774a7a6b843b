"""Turn text or JSON Lines files, plain or gzipped, into word pieces and a vocabulary for pre-training T5."""

import argparse
import re
from collections.abc import Sequence

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.flags import FlagParser
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE
from modelzoo.transformers.data_processing.preparing.documents import DocumentReader, Piece
from modelzoo.transformers.data_processing.preparing.output_dir import (
    VOCABULARY_FILE,
    in_every_split,
    replacing,
    split_names,
)
from modelzoo.transformers.data_processing.preparing.pieces_writer import TEXT_FILE, Run, write_pieces
from modelzoo.transformers.data_processing.preparing.progress import progress_bar
from modelzoo.transformers.data_processing.preparing.text_tool import (
    add_corpus_flags,
    find_inputs,
    in_groups,
    run_tool,
)
from modelzoo.transformers.data_processing.preparing.tokenization import Tokenizer, load_tokenizer
from modelzoo.transformers.data_processing.preparing.workers import Workers
from modelzoo.transformers.data_processing.reading.description import describe
from modelzoo.transformers.data_processing.reading.meta_file import META_FILE
from modelzoo.transformers.data_processing.reading.piece_ids import listed_sentinels
from modelzoo.transformers.data_processing.reading.vocabulary import Vocabulary

SPECIAL = ("<pad>", "</s>", "<unk>")
_WRITTEN = [*in_every_split(META_FILE, TEXT_FILE, PARAMS_FILE), VOCABULARY_FILE]
_UNWRITABLE = re.compile(r"[\s\0\ufeff]")


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    files, size = find_inputs(options.inputs)
    reader = DocumentReader(options.format, options.jsonl_key, options.encoding)
    output_dir = expanded(options.output_dir)
    splits = split_names(options.eval_fraction)
    tokenizer = load_tokenizer(options.tokenizer)
    encode, (spellings, vocabulary) = tokenizer.encode, _spellings(tokenizer)

    def cut(texts: Sequence[Piece]) -> list[Run]:
        return [None if text is None else [spellings[token] for token in encode(text)] for text in texts]

    with (
        Workers(options.processes, cut) as workers,
        replacing(output_dir, _WRITTEN, options.force) as hidden,
        progress_bar(size) as advance,
    ):
        groups = workers.map(cut, in_groups(text for path in files for text in reader.pieces(path, advance)))
        runs = (run for group in groups for run in group)
        totals = write_pieces(runs, [hidden / name for name in splits], options.eval_fraction)
        for name, total in zip(splits, totals, strict=True):
            if not total:
                raise UserError(
                    f"There is too little text: {output_dir / name} would get none. Give more"
                    f"{', or change --eval_fraction' if name else ''}."
                )
            describe(hidden / name, tokenizer=options.tokenizer, vocab_size=len(vocabulary), n_tokens=total)
        vocabulary.save(hidden / VOCABULARY_FILE)
    for name, total in zip(splits, totals, strict=True):
        print(f"Wrote {total:,} word pieces to {output_dir / name}")
    print(f"The vocabulary is {output_dir / VOCABULARY_FILE}")
    print(f"The model needs a src_vocab_size of at least {len(vocabulary)}")


def _spellings(tokenizer: Tokenizer) -> tuple[list[str], Vocabulary]:
    """The word piece for each of the tokenizer's ids, and the vocabulary, which leaves out sentinels."""
    if (tokens := tokenizer.tokens) is None:
        spellings = [chr(byte) if 32 < byte < 127 else _escaped(chr(byte)) for byte in range(256)]
        spellings[ord(" ")] = "▁"
        return spellings, Vocabulary([*SPECIAL, *spellings])
    spellings = [
        _UNWRITABLE.sub(lambda found: _escaped(found[0]), tokens.get(number) or f"<unused_{number}>")
        for number in range(tokenizer.vocab_size)
    ]
    listed = spellings[: len(spellings) - listed_sentinels(spellings)]
    return spellings, Vocabulary([*listed, *(token for token in SPECIAL if token not in listed)])


def _escaped(character: str) -> str:
    return f"<0x{ord(character):02X}>"


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    add_corpus_flags(parser)
    parser.add_argument("--tokenizer", default="bytes", help="a Hugging Face name or folder; default: bytes")
    return parser.parse_args(arguments)

"""Turn text or JSON Lines files, plain or gzipped, into a data set in the GPT HDF5 layout."""

import argparse
from collections.abc import Sequence

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser

from .preparing.command_line import Corpus, add_corpus_flags, count, group_chunks, run_tool
from .preparing.hdf5_writer import SAMPLES_PER_FILE, compress, write_data_set
from .preparing.tokenization import load_tokenizer, pack
from .preparing.workers import ForkedPool

MAX_SEQUENCE_LENGTH = 1 << 22


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    corpus = Corpus(options, options.keep_empty_lines)
    tokenizer = load_tokenizer(options.tokenizer)
    with ForkedPool(options.processes, tokenizer, compress) as workers, corpus.read() as chunks:
        tokens = workers.map(tokenizer, group_chunks(chunks))
        blocks = workers.map(compress, pack(tokens, options.max_sequence_length, tokenizer.eos_id))
        counts = write_data_set(
            blocks,
            options.output_dir,
            {"tokenizer": options.tokenizer, "vocab_size": tokenizer.vocab_size, "eos_id": tokenizer.eos_id},
            eval_fraction=options.eval_fraction,
            samples_per_file=options.samples_per_file,
            force=options.force,
        )
    for folder, total in counts.items():
        print(f"Wrote {total:,} examples of {options.max_sequence_length} tokens to {folder}")
    print(f"The model needs vocab_size: {tokenizer.vocab_size}")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    flag = parser.add_argument
    add_corpus_flags(parser)
    flag("--tokenizer", default="bytes", help="a Hugging Face name or folder; default: bytes")
    flag("--max_sequence_length", type=count, default=128, metavar="N", help="default: 128")
    flag("--keep_empty_lines", action="store_true", help="keep the empty lines of plain text")
    flag("--samples_per_file", type=count, default=SAMPLES_PER_FILE, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.max_sequence_length > MAX_SEQUENCE_LENGTH:
        raise UserError(f"--max_sequence_length can be at most {MAX_SEQUENCE_LENGTH:,}.")
    return options

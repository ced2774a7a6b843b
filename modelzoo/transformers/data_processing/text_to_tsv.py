"""Turn the text of each class into train.tsv and dev.tsv for SST2DataProcessor.

An example is a line of a text file, or a record of a JSON Lines file.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.flags import FlagParser
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE
from modelzoo.transformers.data_processing.preparing.documents import DocumentReader
from modelzoo.transformers.data_processing.preparing.output_dir import is_held_out, replacing
from modelzoo.transformers.data_processing.preparing.text_tool import (
    add_text_flags,
    find_inputs,
    fraction,
    run_tool,
)
from modelzoo.transformers.data_processing.reading.description import describe

FILES = ("train.tsv", "dev.tsv")
MAX_EXAMPLE = 1 << 17  # characters; far more than a model reads


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    reader = DocumentReader(options.format, options.jsonl_key, options.encoding)
    classes = [find_inputs([path])[0] for path in options.classes]
    counts = [[0, 0] for _ in classes]
    with (
        replacing(expanded(options.output_dir), [*FILES, PARAMS_FILE], options.force) as hidden,
        ExitStack() as stack,
    ):
        tables = [stack.enter_context((hidden / name).open("w", encoding="utf-8")) for name in FILES]
        for table in tables:
            table.write("sentence\tlabel\n")
        for label, files in enumerate(classes):
            for number, text in enumerate(
                (one for path in files for one in _examples(reader, path)), start=1
            ):
                side = is_held_out(number, options.eval_fraction)
                tables[side].write(f"{_cell(text)}\t{label}\n")
                counts[label][side] += 1
            if 0 in counts[label]:
                raise UserError(
                    f"{options.classes[label]} has too few examples for both {' and '.join(FILES)}: "
                    f"{sum(counts[label])}. Give more, or change --eval_fraction."
                )
        describe(hidden, labels=[str(path) for path in options.classes])
    for label, (path, (train, dev)) in enumerate(zip(options.classes, counts, strict=True)):
        print(f"Label {label} is {path}: {train:,} examples in {FILES[0]} and {dev:,} in {FILES[1]}")
    print(f"The model needs num_labels: {len(classes)}")


def _examples(reader: DocumentReader, path: Path) -> Iterator[str]:
    held, has_records = "", reader.has_records(path)
    for piece in reader.pieces(path, lambda _: None):
        parts = ["", ""] if piece is None else [piece] if has_records else piece.split("\n")
        parts[0] = (held + parts[0])[:MAX_EXAMPLE]
        *whole, held = parts
        yield from (" ".join(text.split()) for text in whole if text.strip())


def _cell(text: str) -> str:
    """Text that starts with a quotation mark could be taken for a quoted cell, and a NUL for UTF-16."""
    text = text.replace("\0", "")
    return '"{}"'.format(text.replace('"', '""')) if text.startswith('"') else text


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    flag = parser.add_argument
    flag("classes", nargs="+", type=Path, metavar="CLASS", help="a file or folder for each label, from 0 on")
    add_text_flags(parser)
    flag("--eval_fraction", type=fraction, default="0.1", metavar="F", help="for dev.tsv; default: 0.1")
    options = parser.parse_args(arguments)
    if len(options.classes) < 2:
        raise UserError("Name a file or folder for each of at least two classes.")
    return options

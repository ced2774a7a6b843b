"""Turn the text of each class into train.tsv and dev.tsv for SST2DataProcessor.

An example is a line of a text file, or a record of a JSON Lines file.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser

from .hdf5_layout import PARAMS_FILE
from .preparing.command_line import add_text_flags, fraction, reader_for, run_tool
from .preparing.documents import DocumentReader
from .preparing.output_dir import replacing, split_index
from .preparing.sources import find_files
from .reading.meta_file import write_data_params

FILES = ("train.tsv", "dev.tsv")
MAX_EXAMPLE_LENGTH = 1 << 17  # characters; far more than a model reads


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    reader = reader_for(options)
    classes = [find_files([path])[0] for path in options.classes]
    counts = [[0, 0] for _ in classes]
    with replacing(options.output_dir, [*FILES, PARAMS_FILE], options.force) as staging, ExitStack() as stack:
        tables = [stack.enter_context((staging / name).open("w", encoding="utf-8")) for name in FILES]
        for table in tables:
            table.write("sentence\tlabel\n")
        for label, files in enumerate(classes):
            texts = (text for path in files for text in _examples(reader, path))
            for number, text in enumerate(texts, start=1):
                split = split_index(number, options.eval_fraction)
                tables[split].write(f"{_cell(text)}\t{label}\n")
                counts[label][split] += 1
            if 0 in counts[label]:
                raise UserError(
                    f"{options.classes[label]} has too few examples for both {' and '.join(FILES)}: "
                    f"{sum(counts[label])}. Give more, or change --eval_fraction."
                )
        write_data_params(staging, labels=[str(path) for path in options.classes])
    for label, (path, (train, dev)) in enumerate(zip(options.classes, counts, strict=True)):
        print(f"Label {label} is {path}: {train:,} examples in {FILES[0]} and {dev:,} in {FILES[1]}")
    print(f"The model needs num_labels: {len(classes)}")


def _examples(reader: DocumentReader, path: Path) -> Iterator[str]:
    """Yield each line or record, with its whitespace collapsed. An example may span several chunks."""
    unfinished, has_records = "", reader.format_of(path) != "text"
    for chunk in reader.chunks(path, lambda _: None):
        if chunk is None:  # the end of a document also ends an example
            parts = ["", ""]
        elif has_records:
            parts = [chunk]
        else:
            parts = chunk.split("\n")
        parts[0] = (unfinished + parts[0])[:MAX_EXAMPLE_LENGTH]
        *finished, unfinished = parts
        yield from (" ".join(text.split()) for text in finished if text.strip())


def _cell(text: str) -> str:
    """Quote text that would be misread as a quoted cell, and drop NULs, which the reader takes for UTF-16."""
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

"""Every format, as people save it, gives the same records, or a message that names the cause."""

import gzip
import io
import json
import tarfile
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from csrun.errors import UserError
from modelzoo.transformers.data_processing.preparing.records import RecordReader
from modelzoo.transformers.data_processing.preparing.sources import find_files

TEXTS = ["007", 'a, "b"; c\nd', "NA é"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'id,text\n0,007\n1,"a, ""b""; c\nd"\n2,NA é\n'


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))
    return file.getvalue()


def texts_in(path, **options):
    reader = RecordReader(**options)
    return [
        record.text("text", "text_key") for file in find_files([path])[0] for record in reader.records(file)
    ]


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FILES = {
    "a.jsonl": LINES,
    "part-00000": LINES,
    "named_as.txt": LINES,
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "gzipped_quietly.jsonl": gzip.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "one_line.json": json.dumps(ROWS),
    "a.csv": CSV,
    "table": CSV,
    "spaced.csv": 'id, text\n0, 007\n1, "a, ""b""; c\nd"\n2, NA é',
    "EXCEL.CSV": '\ufeffsep=;\r\nID; Text ;\r\n0;007;\r\n;;\r\n1;"a, ""b""; c\r\nd";\r\n\r\n2;NA é;\r\n',
    "a.tsv": '"id"\t"text"\n0\t007\n1\t"a, ""b""; c\nd"\n2\tNA é',
    "a.parquet": parquet(),
    "part-1": parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_alone_and_in_a_folder_with_its_readme(tmp_path, name):
    assert texts_in(write(tmp_path / name, FILES[name])) == TEXTS
    write(tmp_path / "README.md", "About the data")
    assert texts_in(tmp_path) == TEXTS


def test_a_saved_data_set(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "two")
    assert texts_in(tmp_path / "one") == texts_in(tmp_path / "two", split="train") == TEXTS
    with pytest.raises(UserError, match="has the splits train, test"):
        texts_in(tmp_path / "two")


@pytest.mark.parametrize(
    "text", ["Well, then\nOne, two\nThree, four\n", "[Music] {sic}\n", "{ a = 1 }\n", "a,b\n"]
)
def test_prose_stays_text(tmp_path, text):
    assert texts_in(write(tmp_path / "a.txt", text)) == [text]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,body\n1,a\n", r"line 2 has no key 'text'.*'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4 is not a row of the table: it has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 is not a row"),
        ("part-0", "id,Review Text\n1,a\n2,b\n", "no key 'text'.*set format to text"),
        ("a.txt", '{\n  "text": "a"\n}', "line 1 is not valid JSON"),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n', "quotes around the header"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "record 2 is not valid JSON"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', "record 2 is not valid JSON"),
        ("a.parquet", parquet()[:-20], r"Cannot read .*a\.parquet"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-9], "truncated"),
        ("a.xlsx", b"PK\x03\x04", "a spreadsheet"),
        ("a.jsonl.tar", tar(), "a tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        texts_in(write(tmp_path / name, content))


def test_a_folder_with_only_a_readme_that_can_be_read_is_refused(tmp_path):
    for name in ("README.md", "data.avro"):
        write(tmp_path / name, "words")
    with pytest.raises(UserError, match="files of data"):
        find_files([tmp_path])


def test_a_long_array_is_not_held_in_memory(tmp_path):
    path = write(tmp_path / "a.json", json.dumps([{"text": "x" * 1000}] * 10_000 + [{"text": "y" * 200_000}]))
    tracemalloc.start()
    total = sum(len(record.fields["text"]) for record in RecordReader().records(Path(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 10_200_000 and peak < 2_000_000

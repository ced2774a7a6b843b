import pytest

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading import text_lines
from modelzoo.transformers.data_processing.reading.text_lines import IndexedLines, read_lines


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_found_by_number_with_a_bounded_index(tmp_path, monkeypatch, end):
    monkeypatch.setattr(text_lines, "MAX_INDEX_ENTRIES", 8)
    files = {tmp_path / f"{size}": [f"é\u2028{size} {n}" for n in range(size)] for size in (5, 0, 70, 33)}
    for path, rows in files.items():
        path.write_text("\ufeff" + f"{end} {end}".join(["header", *rows]), newline="")
    lines = IndexedLines(list(files), skip=1)
    assert [(line.path, line.number, line.text) for line in lines] == [
        (path, 2 * n + 3, row) for path, rows in files.items() for n, row in enumerate(rows)
    ]
    assert sum(len(offsets) for offsets, _ in lines._index) <= 8 + len(files)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\n\xe9\n", "line 2 is not UTF-8"),
        (b"a\0\n\0", "line 1 is not UTF-8"),
        (b"a" * 99, "past the limit"),
    ],
)
def test_unreadable_files(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(text_lines, "MAX_LINE_BYTES", 64)
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(read_lines(tmp_path / "file"))

import pytest

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading.meta_file import index_rows


@pytest.mark.parametrize("meta", ["a b.txt 2", "\ufeff\r\n a b.txt\t3 \r\n\r\n"])
def test_a_count_may_include_the_empty_lines(tmp_path, meta):
    (tmp_path / "a b.txt").write_text("one\n\ntwo\n")
    (tmp_path / "meta.dat").write_text(meta)
    assert [line.text for line in index_rows([tmp_path])] == ["one", "two"]


@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        ("a 3", "line 1 gives a 3 rows, but it has 2"),
        ("a 2\nb 1", "Cannot read .*b: No such file"),
        ("a 2\na 2", "line 2 lists a a second time"),
        ("a,2", "line 1 should be a file's name and its number of rows"),
        ("\n", "lists no file"),
    ],
)
def test_faults(tmp_path, meta, cause):
    (tmp_path / "a").write_text("one\ntwo\n")
    (tmp_path / "meta.dat").write_text(meta)
    with pytest.raises(UserError, match=cause):
        index_rows([tmp_path])
    with pytest.raises(UserError, match=r"There is no meta\.dat"):
        index_rows([tmp_path / "absent"])

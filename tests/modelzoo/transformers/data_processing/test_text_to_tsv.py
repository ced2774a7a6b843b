import pytest

from modelzoo.transformers.data_processing.reading.tables import Table
from modelzoo.transformers.data_processing.reading.text_lines import IndexedLines
from modelzoo.transformers.data_processing.text_to_tsv import main


def test_lines_and_records_come_back_with_their_labels(tmp_path):
    (tmp_path / "a.txt").write_text('"one ""1"""\r\n\r\ntwo\t2\r\nthree')
    (tmp_path / "b.jsonl").write_text('{"text": "four\\n4"}\n{"text": "fi\\u0000ve"}\n')
    arguments = [str(tmp_path / "a.txt"), str(tmp_path / "b.jsonl"), f"--output_dir={tmp_path / 'data'}"]
    with pytest.raises(SystemExit, match=r"a\.txt has too few examples"):
        main(arguments)
    main([*arguments, "--eval_fraction=0.5"])
    lines = IndexedLines([tmp_path / "data" / name for name in ("train.tsv", "dev.tsv")], skip=1)
    assert lines.counts == [3, 2]
    assert [tuple(row.cells.values()) for row in Table(lines, ["sentence", "label"]).rows()] == [
        ('"one ""1"""', "0"),
        ("three", "0"),
        ("four 4", "1"),
        ("two 2", "0"),
        ("five", "1"),
    ]

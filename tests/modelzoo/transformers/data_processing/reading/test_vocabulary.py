import pytest

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading.vocabulary import build_vocabulary, read_vocabulary

TEXT = "Héllo, WORLD's naïve\u00a0café—$5.50 (ΟΔΟΣ) 中文x soft\u00adly a\u200bb\ttab 🙂 " + "long" * 26


@pytest.mark.parametrize("lower", [False, True])
def test_word_pieces_equal_hugging_faces(tmp_path, lower):
    tokenizers = pytest.importorskip("tokenizers")
    build_vocabulary([TEXT[:45] * 2, TEXT], 70, lower, ["[UNK]", "[CLS]", "[SEP]"]).save(tmp_path / "v")
    theirs = tokenizers.BertWordPieceTokenizer(str(tmp_path / "v"), lowercase=lower)
    text = f"{TEXT} Héllol cafés unseen"
    pieces = read_vocabulary(tmp_path / "v").word_pieces(text, lower)
    assert pieces == theirs.encode(text, add_special_tokens=False).tokens
    assert "[UNK]" in pieces and any(piece.startswith("##") for piece in pieces)


def test_an_untidy_file_gives_the_same_ids(tmp_path):
    (tmp_path / "v").write_text("\ufeff[unk] \r\n\u2028\r\n ##b\t-1.5\r\n\r\n")
    vocabulary = read_vocabulary(tmp_path / "v")
    assert vocabulary.ids == {"[unk]": 0, "\u2028": 1, "##b": 2}
    assert vocabulary.special_id("<unk>", "[UNK]") == 0
    with pytest.raises(UserError, match=r"v has no line \[MASK\]"):
        vocabulary.special_id("[MASK]")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("a\n\nb", "line 2 is empty"), ("a\nb 7", "line 2 should hold one"), ("", "is empty")],
)
def test_a_file_whose_ids_are_in_doubt(tmp_path, content, cause):
    (tmp_path / "v").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_vocabulary(tmp_path / "v")

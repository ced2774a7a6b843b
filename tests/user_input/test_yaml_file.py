import os
from pathlib import Path

import pytest

from csrun.errors import UserError
from csrun.user_input.yaml_file import MAX_BYTES, read_yaml


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "params.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_yaml(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(read, encoding, newline):
    assert read(f"a:{newline}  b: données{newline}".encode(encoding)) == {"a": {"b": "données"}}


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("-2.5E3", -2500.0), ("'1e-3'", "1e-3"), ("1e", "1e"), ("2024-13-01", "2024-13-01")],
)
def test_scalars(read, text, value):
    assert read(f"x: {text}") == {"x": value}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_sets_nothing(read, text):
    assert read(text) == {}


def test_a_merged_key_may_be_overridden(read):
    assert read("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


def test_a_line_may_be_repeated_with_a_warning(read, caplog):
    assert read("steps: 150\nsteps: 150") == {"steps": 150}
    [warning] = caplog.messages
    assert "params.yaml, line 2: the key 'steps' is given twice, first on line 1" in warning


def doubling(template):
    return "k0: &k0 {x: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {template.format(n)}\n" for n in range(40))


FAULTS = {
    "line 4: the key 'b' is given twice, first on line 2": "a:\n  b: 1\n  c: 2\n  b: 3",
    "line 2: .*spaces, not tabs": "a:\n\tb: 1",
    "could not determine a constructor": "a: !!python/name:os.getcwd",
    "line 1: 'x' is not a valid int": "a: !!int x",
    "inside its own anchor": "a: &a [*a]",
    "'key: value' lines": "a:1",
    "UTF-8": "a: é".encode("latin-1"),
    "larger than 1 MiB": b"#" * (MAX_BYTES + 1),
    "deeper than the limit": "a: " + "[" * 100_000,
    "limit of 200,000 values": doubling("[*k{0}, *k{0}]"),
    "expands to more": doubling("{{<<: [*k{0}, *k{0}]}}"),
    "limit of 16,777,216 characters": f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]",
    "number is longer than the limit": "a: 1" + ":1" * 1000,
    "impossible number": r'a: "\UFFFFFFFF"',
    "not a character. For a backslash": r'a: "data\0"',
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_the_file_and_the_cause(read, message):
    with pytest.raises(UserError, match=f"params.yaml.*{message}"):
        read(FAULTS[message])


def test_a_pipe_is_read_but_not_waited_for(tmp_path):
    source, sink = os.pipe()
    os.write(sink, b"a: 1")
    os.close(sink)
    with os.fdopen(source):
        assert read_yaml(Path(f"/dev/fd/{source}")) == {"a": 1}
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="nothing was written"):
        read_yaml(tmp_path / "pipe")
    with pytest.raises(UserError, match="larger than 1 MiB"):
        read_yaml(Path("/dev/zero"))


def test_a_folder_is_not_a_file(tmp_path):
    with pytest.raises(UserError, match="Is a directory"):
        read_yaml(tmp_path)


@pytest.mark.parametrize(
    "line", ["b:\xa0\n  c: 1", "b:\xa01", "\xa0\xa0b: 1", "b: ./data\xa0", "b: x\xa0# why"]
)
def test_a_no_break_space_is_named_where_a_plain_one_is_meant(tmp_path, line):
    path = tmp_path / "pasted.yaml"
    path.write_text(f"a: my\xa0folder  # fine\xa0here\n{line}\n", encoding="utf-8")
    with pytest.raises(UserError, match=r"line 2: .* no-break"):
        read_yaml(path)


def test_a_number_with_a_leading_zero_is_octal_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "params.yaml").write_text("seed: 010")
    assert read_yaml(path) == {"seed": 8}
    assert "010 on line 1 as the octal number 8" in caplog.text

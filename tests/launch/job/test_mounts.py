from pathlib import Path

import pytest

from csrun.errors import UserError
from csrun.launch.job.mounts import Mount, combine, parse_mounts


def test_a_string_is_split_and_a_list_is_not(tmp_path):
    for name in ("a", "b", "c,d"):
        (tmp_path / name).mkdir()
    assert list(map(str, parse_mounts("a/, b:RO,", "flag", tmp_path))) == [
        f"{tmp_path}/a",
        f"{tmp_path}/b:ro",
    ]
    assert list(map(str, parse_mounts(["c,d:rw"], "key", tmp_path))) == [f"{tmp_path}/c,d"]
    assert parse_mounts("", "flag", tmp_path) == []


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("a,c,d", "give .*/c,d a flag or list entry of its own"),
        ("a:/inside", "PATH or PATH:ro"),
        (":ro", "PATH or PATH:ro"),
        ("loop", "Too many levels of symbolic links"),
        ("/dev", "a job has its own"),
    ],
)
def test_faults(tmp_path, value, message):
    (tmp_path / "a").mkdir()
    (tmp_path / "c,d").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match=f"flag: .*{message}"):
        parse_mounts(value, "flag", tmp_path)


def test_requests_nest_and_implied_mounts_change_nothing():
    def mounts(*entries):
        return [Mount(Path(entry.removesuffix(":ro")), entry.endswith(":ro"), "") for entry in entries]

    combined = combine(mounts("/a/out", "/a", "/a:ro", "/b"), mounts("/a/work", "/b/lib:ro", "/c"))
    assert list(map(str, combined)) == ["/a:ro", "/a/out", "/b", "/c"]

import json
import os

import pytest

from csrun.errors import UserError
from modelzoo.tools.conversion.hugging_face import read_weights


def safetensors(shape, size, length=None):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    return (length or len(header)).to_bytes(8, "little") + header + bytes(min(size, 4))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", safetensors([1], 4, length=2**60), "truncated"),
        ("model.safetensors", safetensors([10**12], 4), "truncated"),
        ("model.safetensors", safetensors([10**12], 4 * 10**12), "truncated"),
        ("model.safetensors", safetensors([0, 2**63], 0), "truncated"),
        ("model.safetensors", None, "a pipe"),
        ("model.safetensors.index.json", b"[" * 100_000, "nested too deeply"),
        ("model.safetensors.index.json", b" " * (32 << 20) + b"{}", "larger than 32 MiB"),
        ("model.safetensors.index.json", rb'{"weight_map": {"w": "a\u0000"}}', "not a file beside it"),
        ("model.safetensors.index.json", None, "a pipe"),
    ],
    ids=lambda value: "content" if isinstance(value, bytes) else None,
)
def test_false_sizes_and_what_is_no_file(tmp_path, name, content, cause):
    if content is None:
        os.mkfifo(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read_weights(tmp_path)

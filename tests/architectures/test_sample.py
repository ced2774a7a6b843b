"""A sample of `make architectures`, with one model for each way of running."""

import pytest

from tests.architectures.sweep import judge


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi3", "split"),
        ("fnet", "split"),
        ("mixtral", "split"),
        ("longformer", "whole"),
        ("hubert", "eager"),
    ],
)
def test_an_architecture_trains_as_in_plain_pytorch(tmp_path, name, expected):
    assert judge(name, tmp_path)[0] == expected

import gzip
import os
import struct

import numpy as np
import pytest
import torch
from hypothesis import given

from csrun.errors import UserError
from modelzoo.fc_mnist.pytorch.data import get_eval_dataloader, get_train_dataloader
from modelzoo.fc_mnist.pytorch.idx import encode, read_split
from tests.damage import damage, outcome, quick, randoms

IMAGES = np.random.default_rng(0).integers(256, size=(10, 28, 28))
LABELS = np.arange(10)
IMAGE_FILE, LABEL_FILE = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def write(folder, rename=str, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in ((IMAGE_FILE, IMAGES), (LABEL_FILE, LABELS)):
        (folder / rename(name)).write_bytes(pack(encode(values)))


def evaluation(folder, **keys):
    return get_eval_dataloader(
        {"eval_input": {"data_dir": str(folder), "batch_size": 4, "shuffle": False, **keys}}
    )


@pytest.mark.parametrize(
    ("below", "rename", "pack"),
    [
        (".", str, bytes),
        ("MNIST/raw", "{}.gz".format, gzip.compress),
        ("FashionMNIST/raw", "{}.gz".format, bytes),  # unpacked by a browser
        (".", lambda name: name.replace("-idx", ".idx").upper(), bytes),
    ],
)
def test_every_sample_arrives_normalised(tmp_path, below, rename, pack):
    write(tmp_path / below, rename, pack)
    images, labels = map(torch.cat, zip(*evaluation(tmp_path), strict=True))
    torch.testing.assert_close(images, (torch.tensor(IMAGES)[:, None] / 255 - 0.1307) / 0.3081)
    torch.testing.assert_close(labels, torch.arange(10))


def test_training_shuffles_and_drops_a_short_batch(tmp_path):
    write(tmp_path, lambda name: name.replace("t10k", "train"))
    torch.manual_seed(0)
    loader = get_train_dataloader({"train_input": {"data_dir": str(tmp_path), "batch_size": 4}})
    seen = []
    for images, labels in loader:
        torch.testing.assert_close(images, torch.stack([loader.dataset[int(n)][0] for n in labels]))
        seen += labels.tolist()
    assert len(set(seen)) == len(seen) == 8
    assert seen != sorted(seen)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (IMAGE_FILE, b"", "is empty"),
        (IMAGE_FILE, encode(IMAGES)[:9], "truncated"),
        (IMAGE_FILE, encode(IMAGES)[:-1], "truncated"),
        (IMAGE_FILE, gzip.compress(encode(IMAGES))[:-4], "truncated"),
        (IMAGE_FILE, struct.pack(">4I", 2051, 2**32 - 1, 28, 28), "truncated"),
        (IMAGE_FILE, gzip.compress(struct.pack(">4I", 2051, 10**7, 28, 28)), "limit of 100 to 1"),
        (IMAGE_FILE, encode(IMAGES) + b"x", "holds more"),
        (IMAGE_FILE, encode(IMAGES[:, :14]), r"shape \[10, 14, 28\]"),
        (IMAGE_FILE, encode(IMAGES[:0]), "one or more"),
        (IMAGE_FILE, b"<html>404 Not Found</html>", "not an IDX file"),
        (LABEL_FILE, encode(IMAGES), "not an IDX file of labels"),
        (LABEL_FILE, encode(LABELS[:9]), "holds 9 labels"),
        (LABEL_FILE, encode(LABELS + 1), "image 9 the label 10"),
    ],
    ids=lambda value: "content" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    write(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} .*{cause}"):
        evaluation(tmp_path)


@quick(60)
@given(randoms)
def test_damage_is_harmless_or_noticed(tmp_path, random):
    """Only gzip gives the values a checksum, so a plain file is damaged in its header."""
    write(tmp_path)
    whole, path = encode(IMAGES), tmp_path / IMAGE_FILE
    for content in (damage(gzip.compress(whole, mtime=0), random), damage(whole[:16], random) + whole[16:]):
        path.write_bytes(content)
        found = outcome(lambda: read_split(tmp_path, "t10k"), path)
        assert found is None or np.array_equal(found[0], IMAGES)


def test_a_pipe_is_not_opened(tmp_path):
    write(tmp_path)
    (tmp_path / LABEL_FILE).unlink()
    os.mkfifo(tmp_path / LABEL_FILE)
    with pytest.raises(UserError, match=f"{LABEL_FILE}: It is a pipe"):
        evaluation(tmp_path)


def test_missing_data_gets_the_commands(tmp_path):
    with pytest.raises(UserError, match=r"prepare_data\.py'? --data_dir '.*a b' --sample"):
        evaluation(tmp_path / "a b")


def test_two_data_sets_are_not_guessed_between(tmp_path):
    write(tmp_path / "MNIST/raw")
    write(tmp_path / "KMNIST/raw")
    with pytest.raises(UserError, match="several data sets"):
        evaluation(tmp_path)


def test_a_batch_larger_than_the_data(tmp_path):
    write(tmp_path)
    with pytest.raises(UserError, match=r"eval_input\.batch_size is 11"):
        evaluation(tmp_path, batch_size=11, drop_last=True)

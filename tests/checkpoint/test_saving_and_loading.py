import json
import os
import resource
from collections import OrderedDict
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from csrun.checkpoint import DamagedCheckpoint, load_lazily, trial_read
from csrun.errors import UserError
from modelzoo.common.pytorch.cbtorch import load, save

VENDOR_FILE = Path(__file__).parent / "samples" / "vendor-format-0.5.mdl"


def describe(value):
    """The notation of the expected-values file, in which types and order count."""
    if isinstance(value, torch.Tensor):
        values = [number * 1.0 for number in value.flatten().tolist()]
        return {"tensor": str(value.dtype), "shape": list(value.shape), "values": values}
    if isinstance(value, dict):
        return {"container": type(value).__name__, "items": [[k, describe(v)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        return {"container": type(value).__name__, "items": [describe(item) for item in value]}
    return value


def assert_same(actual, expected):
    assert repr(describe(actual)) == repr(describe(expected))


def save_without_checksums(state, path):
    """The vendor's files have none."""
    save(state, path)
    with h5py.File(path, "r+") as file:
        del file.attrs["__csrun_crc32__"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint_1.mdl"


def test_reads_the_vendors_file():
    state = load(VENDOR_FILE)
    assert repr(describe(state)) == repr(json.loads(VENDOR_FILE.with_suffix(".expected.json").read_text()))
    assert state["extra"]["alias"] is state["model"]["0.weight"]


def test_writes_the_vendors_layout(path):
    save(load(VENDOR_FILE), path)
    with h5py.File(VENDOR_FILE) as theirs, h5py.File(path) as ours:
        assert set(ours.attrs) - set(theirs.attrs) == {"__csrun_version__", "__csrun_crc32__"}
        assert set(theirs.attrs) <= set(ours.attrs)
        assert json.loads(ours.attrs["__spec__"])[1] == json.loads(theirs.attrs["__spec__"])[1]
        assert set(ours) == set(theirs)
        for key in ("model.0.weight", "extra.bf16", "extra.a/b", "extra.zero_dim"):
            np.testing.assert_array_equal(ours[key][...], theirs[key][...], strict=True)
            assert set(theirs[key].attrs) - set(ours[key].attrs) == {"compressed", "rtfx_dtypes"}
            for name, value in ours[key].attrs.items():
                np.testing.assert_array_equal(value, theirs[key].attrs[name], strict=True)


keys = st.text("a0./\0é", max_size=3) | st.integers(0, 1) | st.just("__leaf_1__")
tensors = st.integers(0, 99).map(lambda n: torch.arange(n % 4) + n)
leaves = tensors | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
states = st.recursive(
    leaves,
    lambda inner: (
        st.dictionaries(keys, inner, max_size=5)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
        | st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
    ),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(state=states)
def test_any_nesting_comes_back(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "any.mdl"
    save(state, path)
    assert_same(load(path), state)


def test_colliding_paths_stay_apart(path):
    names = ["a.b", "x", "x/y", "x//y", "/x", "", ".", 1, "1", "__leaf_0__", "k" * 70_000]
    state = {name: torch.tensor(index) for index, name in enumerate(names)} | {"a": {"b": torch.ones(1)}}
    save(state, path)
    assert_same(load(path), state)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.uint8, torch.cfloat, torch.float8_e5m2],
)
def test_dtypes_and_views(path, dtype):
    base = torch.arange(9).reshape(3, 3).to(dtype)
    state = [base, base.T, base[1], base[2], base[1, 1], base[:0], base[0].expand(2, 3), base.conj()]
    save(state, path)
    assert_same(load(path), state)


def test_numpy_values_and_sparse_tensors_become_plain(path):
    save([np.float32(0.5), np.arange(3)[::-1], torch.eye(2).to_sparse()], path)
    assert_same(load(path), [0.5, torch.tensor([2, 1, 0]), torch.eye(2)])


def test_tied_weights_are_stored_once_and_survive_torch_save(path, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(500, 100), torch.nn.Linear(100, 500, bias=False))
    model[1].weight = model[0].weight
    save(model.state_dict(), path)
    assert path.stat().st_size < 1.1 * model[0].weight.nbytes
    torch.save(load(path), tmp_path / "zip.mdl")
    torch.save(load(path), tmp_path / "old.mdl", _use_new_zipfile_serialization=False)
    for file in tmp_path.iterdir():
        state = load(file)
        assert_same(state, model.state_dict())
        assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def test_thousands_of_leaves(path):
    state = {"params": list(range(3000)), "state": {n: torch.tensor(n) for n in range(200)}}
    save(state, path)
    assert_same(load(path), state)


def test_reads_lz4(path):
    save_without_checksums({"w": torch.ones(1000)}, path)
    with h5py.File(path, "r+") as file:
        del file["w"]
        file.create_dataset("w", data=np.full(1000, 2, "float32"), **hdf5plugin.LZ4())
    assert_same(load(path), {"w": torch.full((1000,), 2.0)})


@pytest.mark.parametrize("room", [0, 3000, 50_000, 400_000])
def test_a_full_disk_leaves_the_earlier_file(path, room, capfd):
    save({"step": 1}, path)
    state = {"w": torch.ones(100_000), "many": list(range(100))}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UserError, match=r"checkpoint_1\.mdl: File too large"):
            save(state, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert load(path) == {"step": 1}
    assert capfd.readouterr().err == ""


def test_no_checkpoint_is_visible_until_it_is_on_disk(path, monkeypatch):
    visible = []
    monkeypatch.setattr(os, "fsync", lambda _: visible.append(list(path.parent.glob("*.mdl"))))
    save({"step": 1}, path)
    assert visible == [[], [path]]


def endless():
    state = {}
    state["again"] = state
    return state


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"a": [object()]}, "'a.0' is a object"),
        ({"a": {(1, 2): 0}}, r"key \(1, 2\) in 'a'"),
        ({"w": torch.ones(1, device="meta")}, "'w' is a meta tensor"),
        (endless(), "contains itself"),
    ],
)
def test_refuses_what_it_cannot_store(path, state, cause):
    with pytest.raises(UserError, match=cause):
        save(state, path)
    assert not list(path.parent.iterdir())


def test_missing_paths(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        save({}, tmp_path / "absent" / "a.mdl")
    with pytest.raises(UserError, match="No such file"):
        load(tmp_path / "a.mdl")


@pytest.mark.parametrize("write", [save, torch.save])
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.999])
def test_truncated_files(path, write, fraction):
    write({"w": torch.ones(10_000)}, path)
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(DamagedCheckpoint, match=r"checkpoint_1\.mdl: it is truncated"):
        load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"<html>", "not a checkpoint"), (b"version https://git-lfs.github", "LFS pointer")],
)
def test_foreign_files(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(UserError, match=cause) as caught:
        load(path)
    assert isinstance(caught.value, DamagedCheckpoint) == ("LFS" not in cause)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("__version__", 0.6, "Upgrade csrun"),
        ("__SUCCESS__", False, "did not finish"),
        ("__spec__", "[", "damaged"),
        ("w.__metadata__", '{"w.__metadata__": {"__TYPE__": "ObjectSerializer"}}', "'w' is a pickled object"),
    ],
)
def test_hdf5_files_that_cannot_be_read(path, name, value, cause):
    save_without_checksums({"w": torch.ones(1)}, path)
    with h5py.File(path, "r+") as file:
        file.attrs[name] = value
    with pytest.raises(UserError, match=cause) as caught:
        load(path)
    assert isinstance(caught.value, DamagedCheckpoint) == (cause in ("did not finish", "damaged"))


@pytest.mark.parametrize("write", [save, torch.save])
@pytest.mark.parametrize("place", [b"0.123456", b"a note", b"\x07" * 8])
def test_a_flipped_bit_is_noticed(path, write, place):
    write({"note": "a note", "rate": "0.123456", "w": torch.full((8,), 7, dtype=torch.uint8)}, path)
    content = bytearray(path.read_bytes())
    content[content.index(place) + 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match=r"checksum|CRC"):
        load_lazily(path)["w"].read()


def test_an_edit_with_h5py_gets_a_remedy_that_works(path):
    save({"w": torch.ones(2)}, path)
    with h5py.File(path, "r+") as file:
        file["w"][0] = 5
    with pytest.raises(DamagedCheckpoint, match=r"checksum of 'w'.* del file.attrs\['__csrun_crc32__'\]"):
        load(path)
    with h5py.File(path, "r+") as file:
        del file.attrs["__csrun_crc32__"]
    assert load(path)["w"].tolist() == [5, 1]


def test_pickled_code_is_not_run(path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"x": MakesFolder()}, path)
    with pytest.raises(UserError, match=r"pickled Python object \(os.makedirs\)"):
        load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["dataset link", "group link", "soft link", "raw file", "virtual"])
def test_other_files_are_not_read(path, tmp_path, way):
    other = tmp_path / "other.mdl"
    for each in (path, other):
        save({"a/w": torch.ones(2)}, each)
    with h5py.File(path, "r+") as file:
        del file["a"]
        if way == "dataset link":
            file["a/w"] = h5py.ExternalLink(other, "a/w")
        elif way == "group link":
            file["a"] = h5py.ExternalLink(other, "a")
        elif way == "soft link":
            file["out"], file["a"] = h5py.ExternalLink(other, "a"), h5py.SoftLink("/out")
        elif way == "raw file":
            file.create_dataset("a/w", (2,), "float32", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2,), "float32")
            layout[:] = h5py.VirtualSource(other, "a/w", (2,))
            file.create_virtual_dataset("a/w", layout)
    with pytest.raises(UserError, match="another file"):
        load(path)


def replace_record(path, record):
    with h5py.File(path, "r+") as file:
        file.attrs["w.__metadata__"] = json.dumps({"__objects__": ["w"], "w.__metadata__": record})


def constant(shape):
    return {"__TYPE__": "DeferredFullTensor", "shape": shape, "dtype": "torch.bfloat16", "fill_value": 0.5}


@pytest.mark.parametrize("wrap", [lambda record: record, lambda record: [{"__TYPE__": "Outer"}, record]])
def test_deferred_constants(path, wrap):
    save_without_checksums({"w": None}, path)
    replace_record(path, wrap(constant([2, 3])))
    assert_same(load(path), {"w": torch.full((2, 3), 0.5, dtype=torch.bfloat16)})


@pytest.mark.parametrize(("shape", "cause"), [([10**7, 10**7], "more memory"), ([-1], "damaged")])
def test_constants_of_impossible_sizes(path, shape, cause):
    save_without_checksums({"w": None}, path)
    replace_record(path, constant(shape))
    with pytest.raises(UserError, match=cause):
        load(path)


@pytest.mark.parametrize("fault", ["chunks absent", "unpacked size", "block length"])
def test_false_sizes_in_compressed_data(path, fault):
    save({"w": torch.ones(1000)}, path)
    with h5py.File(path, "r+") as file:
        del file["w"]
        dataset = file.create_dataset("w", (1000,), "float32", chunks=(500,), **hdf5plugin.LZ4())
        dataset[: 500 if fault == "chunks absent" else 1000] = 1
        chunk = bytearray(dataset.id.read_direct_chunk((0,))[1])
        if fault != "chunks absent":
            chunk[3 if fault == "unpacked size" else 12] = 0x7F
            dataset.id.write_direct_chunk((0,), bytes(chunk))
    with pytest.raises(UserError, match=r"damaged.*'w'"):
        load(path)


def test_a_safetensors_file_points_to_the_converter(path):
    path.write_bytes((20).to_bytes(8, "little") + b'{"w":{"dtype":"F32"}}')
    with pytest.raises(UserError, match="convert_checkpoint"):
        load(path)


def test_a_lazily_read_file_is_open_while_its_tensors_live(path):
    def is_open():
        return str(path) in [file.path for file in psutil.Process().open_files()]

    save({"w": torch.ones(2)}, path)
    weight = load_lazily(path)["w"]
    assert is_open()
    assert weight.read().tolist() == [1, 1]
    del weight
    assert not is_open()


def test_zeros_among_the_strings_do_not_hang_hdf5(path, monkeypatch):
    monkeypatch.setattr(trial_read, "MAX_SECONDS", 0.5)
    save({"w": torch.ones(2)}, path)
    content = bytearray(path.read_bytes())
    first_entry = content.index(b"GCOL") + 16
    content[first_entry : first_entry + 512] = bytes(512)
    path.write_bytes(content)
    os.truncate(path, 10**10)  # a sparse tail: the wait must not grow with the size of the file
    with pytest.raises(DamagedCheckpoint, match="damaged"):
        load(path)

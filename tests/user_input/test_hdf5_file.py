"""What no HDF5 file can do, whether it is given as a checkpoint or as a data set."""

import os
import subprocess
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given

from csrun import checkpoint
from csrun.errors import UserError
from modelzoo.transformers.data_processing.preparing.hdf5_writer import compress, write_data_set
from modelzoo.transformers.data_processing.reading.hdf5_dataset import HDF5Dataset
from tests.checkpoint.test_saving_and_loading import save_without_checksums
from tests.damage import damage, outcome, quick, randoms

VALUES = np.random.default_rng(0).integers(2, size=(4, 3, 64), dtype=np.int32)
CHUNK = VALUES[:1].tobytes()
FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
}


def read_data_set(path):
    dataset = HDF5Dataset()
    dataset.add([path.parent])
    return [[row.tolist() for row in example.values()] for example in dataset]


@pytest.fixture(params=["checkpoint", "data set"])
def read(request, tmp_path):
    """Reads a file in which `fill` has made the dataset `data`."""

    def read(fill):
        (path := tmp_path / "given/a.h5").parent.mkdir()
        save_without_checksums({"data": VALUES}, path)
        with h5py.File(path, "r+") as file:
            del file["data"]
            fill(file)
        return read_data_set(path) if request.param == "data set" else checkpoint.load(path)["data"].tolist()

    return read


def chunked(file, filters, values=VALUES):
    return file.create_dataset("data", data=values, chunks=(1, *values.shape[1:]), **filters)


@pytest.mark.parametrize("filters", [*FILTERS.values(), hdf5plugin.Blosc(), {"scaleoffset": 0}])
def test_compressed_values_are_read(read, filters):
    assert read(lambda file: chunked(file, filters)) == VALUES.tolist()


@pytest.mark.parametrize("name", ["none", "gzip", "lz4"])
@pytest.mark.parametrize("length", [16, 4096])
def test_a_chunk_that_unpacks_to_another_size(read, name, length):
    def fill(file):
        other = chunked(file, FILTERS[name], np.ones((1, 3, length), np.int32))
        _, chunk = other.id.read_direct_chunk((0, 0, 0))
        del file["data"]
        table = file.create_dataset(
            "data", VALUES.shape, "i4", chunks=(1, 3, 64), **(FILTERS[name] or FILTERS["lzf"])
        )
        for row in range(len(VALUES)):
            table.id.write_direct_chunk((row, 0, 0), chunk, filter_mask=int(name == "none"))

    with pytest.raises(UserError, match=r"a\.h5.* damaged.*'data' at \[0, 0, 0\]"):
        read(fill)


@pytest.mark.parametrize(
    ("shape", "chunks"), [((4, 3, 64), None), ((4, 3, 64), (1, 3, 64)), ((10**12, 3, 64), (1, 3, 64))]
)
def test_values_that_were_never_written_are_not_zeros(read, shape, chunks):
    with pytest.raises(UserError, match=r"a\.h5.* damaged"):
        read(lambda file: file.create_dataset("data", shape, "i4", chunks=chunks))


@pytest.mark.parametrize("way", ["link", "soft link", "raw file", "virtual", "endless virtual", "reference"])
def test_no_other_file_is_opened(read, tmp_path, way):
    """Opening the pipe would block, so that the test would never end."""
    other = tmp_path / "other.h5"

    def fill(file):
        if way == "link":
            file["data"] = h5py.ExternalLink(other, "data")
        elif way == "soft link":
            file["out"], file["data"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/out/data")
        elif way == "raw file":
            file.create_dataset("data", VALUES.shape, "i4", external=[(other, 0, VALUES.nbytes)])
        elif way == "reference":
            file["out"] = h5py.ExternalLink(other, "data")
            file.create_dataset("data", VALUES.shape, h5py.ref_dtype)[0, 0, 0] = file.ref
        else:
            rows = slice(h5py.h5s.UNLIMITED if "endless" in way else 4)
            layout = h5py.VirtualLayout(VALUES.shape, "i4", (None, 3, 64))
            layout[rows] = h5py.VirtualSource(other, "data", VALUES.shape, maxshape=(None, 3, 64))[rows]
            file.create_virtual_dataset("data", layout)
        file.close()
        os.mkfifo(other)

    with pytest.raises(UserError, match=r"no numbers|integers" if way == "reference" else "in another file"):
        read(fill)


def test_no_filter_plugin_is_loaded(read, tmp_path):
    source = f'#include <sys/stat.h>\nint made = mkdir("{tmp_path}/loaded", 0700);'
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libmarker.so"]
    subprocess.run(build, input=source, text=True, check=True)

    def fill(file):
        table = file.create_dataset(
            "data", VALUES.shape, "i4", chunks=VALUES.shape, compression=400, allow_unknown_filter=True
        )
        table.id.write_direct_chunk((0, 0, 0), VALUES.tobytes())
        h5py.h5pl.prepend(bytes(tmp_path))

    try:
        with pytest.raises(UserError, match=r"filters \[400\]"):
            read(fill)
        assert not (tmp_path / "loaded").exists()
        with h5py.File(tmp_path / "given/a.h5") as file, pytest.raises(OSError):
            file["data"][0]
        assert (tmp_path / "loaded").exists()  # as HDF5 does when left alone
    finally:
        h5py.h5pl.remove(0)


def test_a_data_set_with_a_vast_chunk(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        shape = (10**6, 3, 64)
        table = file.create_dataset(
            "data", VALUES.shape, "i4", maxshape=shape, chunks=shape, compression="gzip"
        )
        table.id.write_direct_chunk((0, 0, 0), zlib.compress(CHUNK))
    with pytest.raises(UserError, match="limit of 256 MiB"):
        read_data_set(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["a.h5", "data_params.json"])
def test_a_pipe_in_a_data_set(tmp_path, name):
    os.mkfifo(tmp_path / name)
    (tmp_path / "b.h5").touch()
    with pytest.raises(UserError, match=f"{name}: It is a pipe"):
        read_data_set(tmp_path / name)


@pytest.mark.parametrize("name", ["examples_000000.h5", "data_params.json"])
def test_damage_to_a_data_set_is_harmless_or_noticed(tmp_path, name):
    write_data_set([compress(VALUES)], tmp_path, {})
    whole = (path := tmp_path / name).read_bytes()

    @quick(150)
    @given(randoms)
    def check(random):
        path.unlink()  # HDF5 knows an open file by its inode
        path.write_bytes(damage(whole, random))
        assert outcome(lambda: read_data_set(path), tmp_path) in (None, VALUES.tolist())

    check()

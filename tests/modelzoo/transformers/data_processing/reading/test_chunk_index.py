import h5py
import numpy as np
import pytest

from csrun.errors import UserError
from modelzoo.transformers.data_processing.dataset_to_hdf5 import convert_dataset_to_HDF5
from modelzoo.transformers.data_processing.reading import hdf5_dataset
from modelzoo.transformers.data_processing.reading.hdf5_dataset import MAX_OPEN_FILES, HDF5Dataset

FILES = MAX_OPEN_FILES + 1


def write(folder, shape, **options):
    values = np.random.default_rng(0).integers(2, size=(FILES, *shape), dtype=np.int16)
    for number, part in enumerate(values):
        with h5py.File(folder / f"{number:03}.h5", "w") as file:
            file.create_dataset("data", data=part, **options)


def read_all(folder):
    dataset = HDF5Dataset(4)
    return dataset.__getitems__(dataset.add([folder])[::-1])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 3, 4), {}),
        ((5, 3, 4), {"chunks": (2, 3, 4)}),
        ((5, 3, 4), {"chunks": (2, 3, 4), "compression": "gzip"}),
        ((21,), {"chunks": (3,), "compression": "gzip", "dtype": ">i4"}),
    ],
)
def test_many_files_are_read_without_opening_each_again(tmp_path, monkeypatch, shape, options):
    write(tmp_path, shape, **options)
    with monkeypatch.context() as patch:
        patch.setattr(hdf5_dataset, "MAX_INDEXED_CHUNKS", 0)
        expected = read_all(tmp_path)
    monkeypatch.setattr(hdf5_dataset, "open_file", None)
    assert all(rows.equal(expected[name]) for name, rows in read_all(tmp_path).items())


def test_a_damaged_chunk_is_reported(tmp_path):
    write(tmp_path, (5, 3, 4), chunks=(1, 3, 4), compression="gzip")
    with h5py.File(tmp_path / "007.h5", "r+") as file:
        file["data"].id.write_direct_chunk((2, 0, 0), b"not gzip")
    with pytest.raises(UserError, match=r"007\.h5 is truncated, damaged"):
        read_all(tmp_path)


@pytest.mark.parametrize("make", [list, iter])
def test_convert_takes_the_model_zoos_arguments(tmp_path, make):
    def collate(starts):
        ids = np.array(starts)[:, None] + np.arange(4)
        return {"input_ids": ids, "labels": ids + 1}

    assert convert_dataset_to_HDF5(make(range(99)), tmp_path, "part", 3, 1, 8, collate, "i2", None) == 99
    with h5py.File(tmp_path / "part_000000.h5") as file:
        assert (file["data"].dtype, file["data"].compression) == (np.int16, None)
    assert read_all(tmp_path)["labels"][:, 0].tolist() == list(range(99, 0, -1))

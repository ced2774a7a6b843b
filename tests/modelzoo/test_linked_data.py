"""Data that links out of a container's mounts is, from inside, a link to nothing."""

import json

import pytest

from csrun.errors import UserError
from csrun.launch.job_context import VISIBLE_PATHS_VARIABLE
from modelzoo.fc_mnist.pytorch import idx
from modelzoo.transformers.data_processing.glue_processors import SST2DataProcessor
from modelzoo.transformers.data_processing.processors import GptHDF5MapDataProcessor
from modelzoo.transformers.data_processing.reading.meta_file import index_rows


def read_hdf5(folder):
    next(iter(GptHDF5MapDataProcessor({"data_dir": str(folder), "batch_size": 1}).create_dataloader()))


def read_glue(folder):
    (vocabulary := folder.with_name("vocab.txt")).write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    params = {"data_dir": str(folder), "vocab_file": str(vocabulary), "max_sequence_length": 8}
    SST2DataProcessor(params | {"batch_size": 1}).create_dataloader()


READERS = {
    "IDX": (lambda folder: idx.read_split(folder, "train"), [f"{n}.gz" for n in idx.file_names("train")]),
    "HDF5": (read_hdf5, ["a.h5"]),
    "CSV": (lambda folder: index_rows([folder]), ["meta.dat", "a.csv"]),
    "GLUE": (read_glue, ["train.tsv"]),
}


@pytest.mark.parametrize("linked", ["the folder", "each file"])
@pytest.mark.parametrize("kind", READERS)
def test_the_error_names_the_mount_to_add(tmp_path, monkeypatch, kind, linked):
    (read, names), folder = READERS[kind], tmp_path / "data"
    monkeypatch.setenv(VISIBLE_PATHS_VARIABLE, json.dumps([str(tmp_path)]))
    if linked == "the folder":
        folder.symlink_to("/unmounted/corpus")
    else:
        folder.mkdir()
        for name in names:
            (folder / name).symlink_to(f"/unmounted/corpus/{name}")
    with pytest.raises(UserError, match="add --mount-dirs /unmounted/corpus "):
        read(folder)

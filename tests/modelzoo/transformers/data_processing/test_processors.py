import itertools
import json
import pickle

import h5py
import numpy as np
import pytest

from csrun.data.batch_source import BatchSource, Position
from csrun.errors import UserError
from modelzoo.transformers.data_processing.example_processor import batch_like
from modelzoo.transformers.data_processing.processors import (
    DummyDataProcessor,
    GptHDF5DataProcessor,
    GptHDF5MapDataProcessor,
)
from modelzoo.transformers.data_processing.reading.hdf5_dataset import MAX_OPEN_FILES


def numbered(numbers, length=4):
    return np.array([[[n] * length, [1] * length, [n + 1] * length] for n in numbers], np.int32)


def write(path, data, **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["data"] = data
        file.attrs.update(attributes)


def loader(folder, section="train_input", **keys):
    params = {"data_dir": folder and str(folder), "batch_size": 4} | keys
    return GptHDF5MapDataProcessor(params, section=section, vocab_size=200, positions=8).create_dataloader()


def numbers(batches):
    return [number for batch in batches for number in batch["input_ids"][:, 0].tolist()]


@pytest.fixture
def ten(tmp_path):
    write(tmp_path / "ten/a.h5", numbered(range(7)), n_examples=7)
    write(tmp_path / "ten/b.h5", numbered(range(7, 10)))
    return tmp_path / "ten"


def test_the_last_batch(ten):
    assert numbers(loader(ten)) == list(range(8))
    assert numbers(loader(ten, "eval_input")) == numbers(loader(ten, drop_last=False)) == list(range(10))
    *_, last = loader(ten, pad_last=True)
    assert last["attention_mask"].sum(1).tolist() == [4, 4, 0, 0]
    assert last["labels"][:, 0].tolist() == [9, 10, 0, 0]


def test_subsets_lists_and_mixtures(ten, tmp_path):
    write(tmp_path / "more/a.h5", numbered([100, 101]))
    assert numbers(loader(ten, data_subset="0.7-1.0, 0-0.1")) == [0, 7, 8, 9]
    listed = GptHDF5DataProcessor({"data_dir": [str(tmp_path / "more"), str(ten)], "batch_size": 4})
    assert numbers(listed.create_dataloader()) == [100, 101, *range(10)]
    mixture = [
        {"data_dir": str(ten), "weight": 1, "data_subset": "0.5-0.9"},
        {"data_dir": str(tmp_path / "more"), "weight": 2},
    ]
    assert sorted(numbers(loader(None, mixture=mixture, num_samples=12))) == [
        5,
        6,
        7,
        8,
        *[100] * 4,
        *[101] * 4,
    ]


def test_workers_share_a_shuffled_order_and_resume_it(ten):
    def read(start, count, share=0, shares=1, seed=3):
        source = BatchSource(loader(ten, shuffle=True, shuffle_seed=seed, batch_size=2), 0, repeat=True)
        assert source.is_indexed
        return [
            numbers([batch])
            for _, batch in itertools.islice(source.for_rank(share, shares).read(start), count)
        ]

    whole = read(Position(), 15)
    epochs = np.reshape(whole, (3, 10))
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) == 3
    assert read(Position(1, 2), 4, share=1, shares=2) == whole[8::2]
    assert read(Position(), 15, seed=4) != whole


def test_token_streams(tmp_path):
    write(tmp_path / "a.h5", np.arange(10, dtype=np.uint16))
    (batch,) = loader(tmp_path, max_sequence_length=3, batch_size=3)
    assert batch["input_ids"].flatten().tolist() == list(range(9))
    assert batch["labels"].flatten().tolist() == list(range(1, 10))
    assert batch["attention_mask"].all()


def test_data_params_names_the_rows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data_0"], file["data_1"] = numbered(range(4))[:, [2, 0]], numbered(range(4))[:, [1]]
    names = {"data_0_features": ["labels", "input_ids"], "data_1_features": ["attention_mask"]}
    (tmp_path / "data_params.json").write_text(json.dumps(names), encoding="utf-8-sig")
    assert numbers(loader(tmp_path)) == [0, 1, 2, 3]
    (tmp_path / "data_params.json").write_text('{"features": ["input_ids", "labels", "attention_span"]}')
    with pytest.raises(UserError, match=r"data_params\.json lists .*attention_span"):
        loader(tmp_path)


def test_only_a_loader_of_ones_own_needs_the_data_for_its_shapes(ten):
    class Cropped(GptHDF5DataProcessor):
        def create_dataloader(self):
            return [{"labels": batch["labels"][:, :2]} for batch in super().create_dataloader()]

    def shape(kind, folder):
        return batch_like(kind({"data_dir": str(folder), "batch_size": 3}, default_length=9))["labels"].shape

    assert shape(GptHDF5DataProcessor, ten / "absent") == (3, 9)
    assert shape(GptHDF5DataProcessor, ten) == (3, 4)
    assert shape(Cropped, ten) == (3, 2)


def test_open_files_are_bounded_and_stay_with_their_process(tmp_path):
    for number in range(48):
        write(tmp_path / f"{number:02}.h5", numbered([number]))
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    batches = loader(tmp_path, num_workers=1, persistent_workers=False)
    assert [int(example["labels"][0]) for example in batches.dataset] == list(range(1, 49))
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) - before <= MAX_OPEN_FILES
    assert numbers(batches) == list(range(48))
    assert pickle.loads(pickle.dumps(batches.dataset))[-1]["labels"][0] == 48


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros((0, 3, 4), int), "is empty"),
        (np.zeros((2, 4), int), r"shape \[2, 4\]"),
        (np.zeros((2, 5, 4), int), r"shape \[2, 5, 4\]"),
        (3, r"shape \[\]"),
        (np.zeros((2, 3, 4)), "float64"),
        (np.arange(50), "Set max_sequence_length"),
        (numbered([1, 199]), "token id 200, but model.vocab_size is 200"),
        (numbered([-1, 1]), "token id -1"),
        (numbered([1, 1]).astype(np.int64) + np.array([[2**32], [0], [0]]), "token id 4294967297"),
        (numbered([5, 5])[:, [0, 2, 1]], "attention_mask"),
        (numbered([1], length=9), "max_position_embeddings is 8"),
        (numbered([1], length=5), "a.h5 has 4"),
        (h5py.ExternalLink("a.h5", "data"), "behind a link"),
        (h5py.SoftLink("/other"), "behind a link"),
    ],
)
def test_wrong_content_names_the_file(ten, data, cause):
    write(ten / "c.h5", data)
    with pytest.raises(UserError, match=cause) as caught:
        list(loader(ten))
    assert str(ten / "c.h5") in str(caught.value)


def test_storage_in_other_files_is_not_followed(ten):
    layout = h5py.VirtualLayout((7, 3, 4), "i4")
    layout[:] = h5py.VirtualSource(ten / "a.h5", "data", (7, 3, 4))
    for create in (
        lambda file: file.create_virtual_dataset("data", layout),
        lambda file: file.create_dataset("data", (2, 3, 4), "i4", external=[(ten / "a.h5", 0, 96)]),
    ):
        with h5py.File(ten / "c.h5", "w") as file:
            create(file)
        with pytest.raises(UserError, match=r"c\.h5: 'data' is behind a link or in another file"):
            loader(ten)


def test_a_damaged_file_is_named(ten):
    whole = (ten / "a.h5").read_bytes()
    for content, cause in ((b"", "is empty"), (whole[:-9], "is truncated"), (b"text", ".* not HDF5")):
        (ten / "a.h5").write_bytes(content)
        with pytest.raises(UserError, match=rf"a\.h5 {cause}"):
            loader(ten)
    write(ten / "a.h5", numbered([1]), n_examples=7)
    with pytest.raises(UserError, match=r"a\.h5 should hold 7 examples"):
        loader(ten)


def test_missing_data_gets_the_command_and_the_mount(tmp_path, monkeypatch):
    monkeypatch.setenv("CSRUN_VISIBLE_PATHS", '["/usr"]')
    with pytest.raises(UserError, match=r"(?s)--mount-dirs .*prepare_data\.py"):
        loader(tmp_path / "absent")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"batch_size": 11}, "only 10 examples"),
        ({"data_subset": "0-0.5,0.4-1"}, "overlap"),
        ({"data_subset": "half"}, "write fractions"),
        ({"data_subset": "0-0.01"}, "none of the 10"),
        ({"use_vsl": True}, "not implemented"),
    ],
)
def test_bad_settings(ten, keys, cause):
    with pytest.raises(UserError, match=cause):
        loader(ten, **keys)


def test_packed_documents_come_with_their_spans(ten, tmp_path):
    rows = np.array([[[5, 6, 7], [1, 1, 1], [6, 7, 8], [1, 0, 0], [0, 1, 0]]] * 2)
    write(tmp_path / "packed" / "a.h5", rows)
    params = {"data_dir": str(tmp_path / "packed"), "batch_size": 2, "use_vsl": True}
    (batch,) = GptHDF5DataProcessor(params, reads_spans=True).create_dataloader()
    assert batch["attention_span"].tolist() == [[1, 0, 0]] * 2
    assert batch["position_ids"].tolist() == [[0, 1, 0]] * 2

    (tmp_path / "packed" / "data_params.json").write_text(json.dumps({"features": list(batch)}))
    with pytest.raises(UserError, match="Set use_vsl: true"):
        loader(tmp_path / "packed")
    with pytest.raises(UserError, match="attention_span, position_ids"):
        GptHDF5DataProcessor(params | {"data_dir": str(ten)}, reads_spans=True).create_dataloader()
    rows[1, 4, 2] = 3
    write(tmp_path / "packed" / "a.h5", rows)
    with pytest.raises(UserError, match=r"Example 1 of .* position_ids outside 0 to 2"):
        list(GptHDF5DataProcessor(params, reads_spans=True).create_dataloader())


def random_tokens(**keys):
    params = {"batch_size": 3, "num_samples": 12, "max_sequence_length": 20} | keys
    return DummyDataProcessor(params, vocab_size=11).create_dataloader()


def test_random_tokens_follow_from_the_seed():
    batches = list(random_tokens())
    ids, mask, labels = (np.concatenate([batch[name] for batch in batches]) for name in batches[0])
    assert ids.shape == (12, 20)
    assert ids.dtype == np.int32
    assert set(ids.flat) == set(range(11))
    assert len(np.unique(ids, axis=0)) == 12
    assert (ids[:, 1:] == labels[:, :-1]).all()
    assert mask.all()
    assert next(iter(random_tokens(batch_size=12)))["input_ids"].tolist() == ids.tolist()
    assert next(iter(random_tokens(batch_size=12, seed=1)))["input_ids"].tolist() != ids.tolist()
    with pytest.raises(UserError, match=r"model\.vocab_size is only 11"):
        random_tokens(vocab_size=12)


def test_random_tokens_resume_anywhere():
    def read(start, count):
        source = BatchSource(random_tokens(shuffle=True, shuffle_seed=2), 0, repeat=True)
        assert source.is_indexed
        return [batch["labels"].tolist() for _, batch in itertools.islice(source.read(start), count)]

    assert read(Position(1, 2), 3) == read(Position(), 9)[6:]

import pytest
import torch

from csrun.errors import UserError
from modelzoo.transformers.data_processing.dataset_to_hdf5 import convert_dataset_to_HDF5
from modelzoo.transformers.data_processing.reading.hdf5_dataset import HDF5Dataset


def item(number, length=4):
    tokens = torch.arange(number, number + length + 1)
    return {"input_ids": tokens[:-1], "labels": tokens[1:]}


def read(folder):
    dataset = HDF5Dataset()
    return dataset.__getitems__(dataset.add([folder]))


@pytest.mark.parametrize("kind", [list, iter])
def test_round_trip(tmp_path, kind):
    items = [item(number) for number in range(150)]
    assert convert_dataset_to_HDF5(kind(items), tmp_path, samples_per_file=100, num_workers=2) == 150
    batch = read(tmp_path)
    assert batch["attention_mask"].all()
    for name in ("input_ids", "labels"):
        assert batch[name].tolist() == [one[name].tolist() for one in items]


def test_random_items_differ_but_not_with_the_number_of_workers(tmp_path):
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return item(int(torch.randint(10**9, ())))

    for count in (1, 2):
        convert_dataset_to_HDF5(Noise(), tmp_path / str(count), num_workers=count)
    one, two = (read(tmp_path / count)["labels"] for count in "12")
    assert torch.equal(one, two)
    assert len(one.unique(dim=0)) == 200


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (item(0, length=5), "5 tokens, but item 0 has 4"),
        (item(-100), "input_ids that are not whole numbers"),
        ({"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}, "labels equal to its input_ids"),
        ({"input_ids": [1, 2, 3, 4]}, "the keys"),
        (torch.zeros(2, 4), "the shapes"),
    ],
)
def test_a_bad_item_is_named_and_nothing_is_left(tmp_path, bad, cause):
    with pytest.raises(UserError, match=f"Item 70 of the dataset has {cause}"):
        convert_dataset_to_HDF5([*map(item, range(70)), bad], tmp_path, samples_per_file=10)
    assert not list(tmp_path.iterdir())

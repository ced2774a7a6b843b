import psutil
import pytest
import torch
from torch import nn

from csrun.errors import UserError
from csrun.runtime.shared_memory import is_shared
from csrun.runtime.weight_store import WeightStore
from csrun.system import host
from tests.trainer import toy


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)


def resident_in(folder):
    return sum(part.rss for part in psutil.Process().memory_maps(grouped=False) if str(folder) in part.path)


def test_an_ordinary_constructor_fills_the_store_with_the_same_weights(tmp_path):
    with WeightStore(tmp_path).receiving_weights(0):
        model = encoder()
    assert all(map(is_shared, model.parameters()))
    torch.testing.assert_close(model.state_dict(), encoder().state_dict(), rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == []


def test_a_model_moves_to_the_store_only_once_it_outgrows_the_limit(tmp_path):
    store = WeightStore(tmp_path)
    with store.receiving_weights(10**6):
        encoder()
    assert not store.is_used
    with store.receiving_weights(4000):
        assert all(map(is_shared, encoder().parameters()))


def test_a_weight_is_not_parted_from_its_alias(tmp_path):
    values, model = torch.zeros(4), nn.Module()
    with WeightStore(tmp_path).receiving_weights(0):
        model.weight = nn.Parameter(values)
    values += 1
    assert model.weight.tolist() == [1] * 4


def test_letting_go_frees_the_pages_and_keeps_their_contents(tmp_path):
    store = WeightStore(tmp_path)
    tensor = store.place(torch.arange(2**20))
    assert resident_in(tmp_path) >= tensor.nbytes
    store.evict([tensor])
    assert resident_in(tmp_path) == 0
    assert torch.equal(tensor, torch.arange(2**20))


def test_a_folder_that_cannot_hold_the_store_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"weight store in .*file/store.*store_dir"):
        WeightStore(tmp_path / "file" / "store").place(torch.ones(1))


WIDE = {"width": 2**26}  # 2.7 GB of weights


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(host, "usable_memory", lambda: host.PROCESS_BYTES + 2**28)


def test_plain_pytorch_refuses_weights_that_exceed_the_memory(tmp_path, little_memory):
    with pytest.raises(UserError, match=r"weights take over 0.8 GiB.* on CSX"):
        toy.run_toy(tmp_path, model=WIDE)


def test_a_pipeline_by_name_is_refused_with_the_figures_before_its_weights_are_made(tmp_path, little_memory):
    with pytest.raises(UserError, match=r"needs? .*\d.* weight streaming"):
        toy.run_toy(tmp_path, model=WIDE, target_device="CSX", execution_strategy="pipeline")

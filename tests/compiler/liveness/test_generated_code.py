"""The generated kernels under masks, at sizes that take several tiles, blocks and threads."""

import pytest
import torch
import transformers

from csrun.compiler.passes import chunked_logits
from csrun.compiler.planning import planner
from tests.models import Custom
from tests.parity import assert_parity

SIZES = {"hidden_size": 72, "intermediate_size": 300, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "BertForMaskedLM": NO_DROPOUT | {"attn_implementation": "eager"},
    "LlamaForCausalLM": {"num_key_value_heads": 1, "use_cache": False},
}


def padded(seed):
    torch.manual_seed(seed)
    ids, places = torch.randint(1, 333, (8, 110)), torch.arange(110)
    mask = (places >= torch.randint(30, (8, 1))) & (places < torch.randint(40, 111, (8, 1)))
    mask[::2] &= torch.rand(4, 110) < 0.8
    mask[5] = False
    labels = ids.where(mask & (torch.rand(8, 110) < 0.7), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize(("name", "size"), [("BertForMaskedLM", 8), ("LlamaForCausalLM", 4)])
def test_padding_on_both_sides_and_in_the_middle(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(planner, "time_units", lambda *_: {})  # so generated code gets all that it can run
    monkeypatch.setattr(chunked_logits, "MAX_LOGITS_BYTES", 2**18)
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    net = kind(kind.config_class(vocab_size=333, **SIZES, **MODELS[name]))
    model = Custom(lambda m, batch: m.net(**batch).loss, net=net)
    settings = {"codegen": True, "target_cores": 3, "num_stages": 1, "micro_batch_size": size}
    plan = assert_parity(model, [padded(0), padded(1)], tmp_path, **settings)
    assert plan.est_skipped_token_share > 0.4

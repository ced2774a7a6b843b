"""Unmodified Hugging Face models, with padding, split over three stages."""

import pytest
import torch
import transformers as hf

from tests.models import Custom
from tests.parity import assert_parity, start_pipeline

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT, intermediate_size=32)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**SIZES, intermediate_size=32, num_key_value_heads=1)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**SIZES, d_kv=8, d_ff=32, num_decoder_layers=2, dropout_rate=0, decoder_start_token_id=0)
    ),
}


def build(name):
    torch.manual_seed(0)
    return Custom(lambda self, batch: self.model(**batch).loss, model=MODELS[name]())


def padded(seed):
    ids = torch.randint(1, 50, (4, 10), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(10) < torch.tensor([10, 3, 7, 2])[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training(tmp_path, name, codegen):
    settings = {"num_stages": 3, "micro_batch_size": 1, "codegen": codegen}
    plan = assert_parity(build(name), [padded(0), padded(1)], tmp_path, **settings)
    assert (plan.num_stages, plan.num_micro_batches) == (3, 4)


@pytest.mark.parametrize("name", MODELS)
def test_evaluation(tmp_path, name):
    model, batches = build(name).eval(), [padded(0), padded(1)]
    with start_pipeline(model, batches, tmp_path, num_stages=3, micro_batch_size=2) as pipeline:
        losses = [result.loss for result in pipeline.run(range(9))]
    assert losses == pytest.approx([model(batch).item() for batch in batches], abs=1e-5)

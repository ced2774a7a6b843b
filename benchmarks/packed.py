"""The `packed` peer: Hugging Face's models rewritten by hand to compute on real tokens alone.

The tokens of a batch are concatenated, attention runs on one sequence at a time, and the output layer sees
only the tokens that have labels. The weights and the gradients are those of the padded model.

In tensor names, T is the real tokens of a batch, H the hidden size, N the heads and D the head size.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.data import IGNORED, Sample


class Tokens:
    """The real tokens of a batch that is padded on the right."""

    def __init__(self, batch: Sample) -> None:
        self.is_real = batch["attention_mask"] == 1
        self.ids = batch["input_ids"][self.is_real]
        self.positions = self.is_real.nonzero()[:, 1]
        self.lengths = self.is_real.sum(1).tolist()

    def attention(self, query_TND: Tensor, key_TND: Tensor, value_TND: Tensor, **options: Any) -> Tensor:
        queries, keys, values = (
            each.transpose(0, 1).unsqueeze(0).split(self.lengths, dim=2)
            for each in (query_TND, key_TND, value_TND)
        )
        outputs = [
            F.scaled_dot_product_attention(*sequence, **options)
            for sequence in zip(queries, keys, values, strict=True)
        ]
        return torch.cat(outputs, dim=2).squeeze(0).transpose(0, 1).flatten(1)


def bert_classifier_loss(model: Any, batch: Sample) -> Tensor:
    tokens = Tokens(batch)
    first_tokens = _bert(model.bert, tokens, wanted=tokens.positions == 0)
    pooled = model.bert.pooler(first_tokens.unsqueeze(1))
    return F.cross_entropy(model.classifier(model.dropout(pooled)), batch["labels"])


def bert_mlm_loss(model: Any, batch: Sample) -> Tensor:
    tokens = Tokens(batch)
    labels = batch["labels"][tokens.is_real]
    wanted = labels != IGNORED
    return F.cross_entropy(model.cls(_bert(model.bert, tokens, wanted)), labels[wanted])


def llama_loss(model: Any, batch: Sample) -> Tensor:
    tokens, decoder = Tokens(batch), model.model
    hidden_TH = decoder.embed_tokens(tokens.ids)
    cos, sin = (
        table.transpose(0, 1) for table in decoder.rotary_emb(hidden_TH, tokens.positions.unsqueeze(0))
    )

    def rotate(heads_TND: Tensor) -> Tensor:
        low, high = heads_TND.chunk(2, dim=-1)
        return heads_TND * cos + torch.cat([-high, low], dim=-1) * sin

    for layer in decoder.layers:
        attention, normed_TH = layer.self_attn, layer.input_layernorm(hidden_TH)
        query, key, value = (
            linear(normed_TH).unflatten(1, (-1, attention.head_dim))
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        dropout = attention.attention_dropout if model.training else 0.0
        attended_TH = tokens.attention(rotate(query), rotate(key), value, is_causal=True, dropout_p=dropout)
        hidden_TH = hidden_TH + attention.o_proj(attended_TH)
        hidden_TH = hidden_TH + layer.mlp(layer.post_attention_layernorm(hidden_TH))

    next_labels = batch["labels"].roll(-1, dims=1)
    next_labels[:, -1] = IGNORED
    labels = next_labels[tokens.is_real]
    wanted = labels != IGNORED
    return F.cross_entropy(model.lm_head(decoder.norm(hidden_TH[wanted])), labels[wanted])


def _bert(bert: Any, tokens: Tokens, wanted: Tensor) -> Tensor:
    """Return the encoder's output for the wanted tokens. The others end at the last attention."""
    ids, positions = tokens.ids.unsqueeze(0), tokens.positions.unsqueeze(0)
    hidden_TH = bert.embeddings(ids, token_type_ids=torch.zeros_like(ids), position_ids=positions).squeeze(0)
    for number, layer in enumerate(bert.encoder.layer, start=1):
        attention = layer.attention.self
        query, key, value = (
            linear(hidden_TH).unflatten(1, (attention.num_attention_heads, -1))
            for linear in (attention.query, attention.key, attention.value)
        )
        dropout = attention.dropout.p if bert.training else 0.0
        attended_TH = tokens.attention(query, key, value, dropout_p=dropout)
        if number == len(bert.encoder.layer):
            attended_TH, hidden_TH = attended_TH[wanted], hidden_TH[wanted]
        hidden_TH = layer.feed_forward_chunk(layer.attention.output(attended_TH, hidden_TH))
    return hidden_TH

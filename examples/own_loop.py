"""A hand-written loop with Muon, parameter groups, clipping and ReduceLROnPlateau.

It trains a small Llama on the bytes of Python's language reference. Only two lines mention csrun.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import csrun

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--eval_every", type=int, default=50)
parser.add_argument("--dropout", type=float, default=0.1)
options = parser.parse_args()
torch.manual_seed(0)


def collate(lines: list[bytes]) -> dict[str, torch.Tensor]:
    ids = torch.tensor([list(line[:96].ljust(96, b"\0")) for line in lines])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


lines = [line.strip().encode() for text in topics.values() for line in text.splitlines() if line[9:].strip()]
train_loader = DataLoader(lines[64:], 16, shuffle=True, drop_last=True, collate_fn=collate)
eval_loader = DataLoader(lines[:64], 16, collate_fn=collate)

config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=2,
    attention_dropout=options.dropout,
)
model = LlamaForCausalLM(config)
model = csrun.compile(model)

matrices = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
tables = [model.model.embed_tokens.weight, model.lm_head.weight]
gains = [weight for weight in model.parameters() if weight.dim() == 1]
optimizers = [
    torch.optim.Muon(matrices, lr=0.02),
    torch.optim.AdamW([{"params": tables}, {"params": gains, "lr": 1e-3, "weight_decay": 0.0}], lr=3e-3),
]
schedulers = [torch.optim.lr_scheduler.ReduceLROnPlateau(each, patience=0) for each in optimizers]

for step, batch in zip(range(1, options.steps + 1), train_loader, strict=False):
    loss = model(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    if step % options.eval_every == 0:
        model.eval()
        with torch.no_grad():
            eval_loss = sum(model(**batch).loss.item() for batch in eval_loader) / len(eval_loader)
        model.train()
        for scheduler in schedulers:
            scheduler.step(eval_loss)
        print(f"step {step}: training loss {loss.item():.3f}, evaluation loss {eval_loss:.3f}")

"""A Lightning module around a small GPT-2.

It trains on the bytes of Python's language reference. Only two lines mention csrun.
"""

import argparse
from pydoc_data.topics import topics

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import csrun

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--dropout", type=float, default=0.1)
options = parser.parse_args()
lightning.seed_everything(0)

Batch = dict[str, torch.Tensor]


class LanguageModel(lightning.LightningModule):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
        sizes = {"vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 2}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=2))

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.log("validation_loss", self.model(**batch).loss, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def collate(lines: list[bytes]) -> Batch:
    ids = torch.tensor([list(line[:96].ljust(96, b"\0")) for line in lines])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


lines = [line.strip().encode() for text in topics.values() for line in text.splitlines() if line[9:].strip()]
train_loader = DataLoader(lines[64:], 16, shuffle=True, drop_last=True, collate_fn=collate)
eval_loader = DataLoader(lines[:64], 16, collate_fn=collate)

module = LanguageModel(options.dropout)
module = csrun.compile(module)
trainer = lightning.Trainer(accelerator="cpu", max_steps=options.steps, gradient_clip_val=1.0)
trainer.fit(module, train_loader, eval_loader)

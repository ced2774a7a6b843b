"""Data loaders, which are those of GPT-2."""

from modelzoo.transformers.pytorch.gpt2.data import PROCESSORS, eval_input_dataloader, train_input_dataloader

__all__ = ["PROCESSORS", "eval_input_dataloader", "train_input_dataloader"]

"""A run.py for an unmodified Hugging Face Llama, on the zoo's GPT data."""

from typing import Any

from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from modelzoo.common.pytorch.run_utils import run
from modelzoo.transformers.data_processing.processors import GptHDF5DataProcessor


class Llama(nn.Module):
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.model = LlamaForCausalLM(LlamaConfig(**params["model"]))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        ids = batch["input_ids"].long()
        return self.model(input_ids=ids, labels=ids).loss


if __name__ == "__main__":
    run(Llama, lambda params: GptHDF5DataProcessor(params["train_input"]).create_dataloader())

"""The keys of params.yaml that belong to this model, which are those of GPT-2."""

from modelzoo.transformers.pytorch.gpt2.config import Gpt2Config, ModelConfig


class LlamaConfig(Gpt2Config):
    model: ModelConfig  # to add keys, name a subclass here

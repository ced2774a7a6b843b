"""The keys of params.yaml that belong to this model: those of GPT-2, and any that you add here."""

from pydantic import Field

from modelzoo.transformers.pytorch.gpt2 import config as gpt2


class ModelConfig(gpt2.ModelConfig):
    name: str = Field("gpt3", description="A label")


class Gpt3Config(gpt2.Gpt2Config):
    model: ModelConfig

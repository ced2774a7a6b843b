"""Llama, Mistral and Qwen2 are GPT-2's code with other params: RMSNorm, SwiGLU and rotary positions."""

from modelzoo.common.registry import registry
from modelzoo.transformers.pytorch.gpt2.model import Gpt2Model

if __package__:
    from .config import LlamaConfig
    from .data import PROCESSORS
else:
    from config import LlamaConfig
    from data import PROCESSORS


@registry.register_model(["llama", "mistral", "qwen2"], datasetprocessor=PROCESSORS)
class LlamaModel(Gpt2Model):
    config_class = LlamaConfig

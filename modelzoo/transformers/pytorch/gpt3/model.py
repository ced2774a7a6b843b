"""GPT-3 is GPT-2 at other sizes. Its sparse attention is the key `fixed_sparse_attention`."""

from modelzoo.common.registry import registry
from modelzoo.transformers.pytorch.gpt2.model import Gpt2Model

if __package__:
    from .config import Gpt3Config
    from .data import PROCESSORS
else:
    from config import Gpt3Config
    from data import PROCESSORS


@registry.register_model("gpt3", datasetprocessor=PROCESSORS)
class Gpt3Model(Gpt2Model):
    config_class = Gpt3Config

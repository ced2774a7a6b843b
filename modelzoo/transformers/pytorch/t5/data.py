"""Data loaders. A batch holds int32 tensors:

input_ids, attention_mask                            [batch, src_max_sequence_length]
decoder_input_ids, decoder_attention_mask, labels    [batch, tgt_max_sequence_length]

With `dynamic_loss_weight` it also has loss_weight, float32 [batch, 1].
"""

from typing import Any

from csrun.user_input.validation import validate
from modelzoo.common.parts import create_processor
from modelzoo.transformers.data_processing.data_functions import data_functions

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig

PROCESSORS = ("T5DynamicDataProcessor", "TransformerDynamicDataProcessor")


def _processor(params: dict[str, Any], section: str) -> Any:
    model = validate(ModelConfig, params.get("model"), "model")
    return create_processor(
        params,
        section,
        DEFAULT_PROCESSOR,
        src_vocab_size=model.source_tokens,
        tgt_vocab_size=model.target_tokens,
        extra_ids=model.extra_ids,
        wants_loss_weight=section == "train_input" and model.mlm_loss_scaling == "precomputed_num_masked",
    )


train_input_dataloader, eval_input_dataloader, example_batch = data_functions(_processor)

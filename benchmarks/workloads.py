"""What is trained: one record for each row of the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from benchmarks import data, packed, text
from benchmarks.models import HuggingFace, gpt2_config, zoo

ADAMW = {"optimizer_type": "AdamW", "learning_rate": 1e-4, "weight_decay": 0.01}


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    loader: Callable[[int], data.Loader]
    batch_size: int = 32
    optimizer: Mapping[str, Any] = field(default_factory=lambda: ADAMW)
    source: Literal["fortunes", "fashion-mnist", "random"] = "fortunes"
    log_steps: int = 1  # a turn ends at a line of the log
    packed_loss: Callable[[Any, data.Sample], Tensor] | None = None  # given the Hugging Face model
    against_cpu_run: bool = False  # the only peer is the same run.py on CPU, which counts as `eager`
    command_steps: int | None = None  # if set, whole commands of this many steps are timed
    own_loop: Literal["loss inside", "loss outside"] | None = None  # times own_loop.py against its plain self

    @property
    def peers(self) -> list[str]:
        if self.against_cpu_run or self.own_loop:
            return ["eager"]
        return ["eager", "compile", "packed"] if self.packed_loss else ["eager", "compile"]


WIDTH, DEPTH, HEADS, FFN_WIDTH, CLASSES = 256, 4, 4, 1024, len(text.TOPICS)
GPT2_MINI = gpt2_config(vocab_size=4096, width=256, depth=6, length=128, tied=False)
GPT2_SMALL = gpt2_config(vocab_size=50257, width=768, depth=12, length=256, tied=True)

transformer = partial(
    HuggingFace,
    vocab_size=text.VOCAB_SIZE,
    hidden_size=WIDTH,
    num_hidden_layers=DEPTH,
    num_attention_heads=HEADS,
    intermediate_size=FFN_WIDTH,
)
bert_classifier = partial(transformer, "BertForSequenceClassification", num_labels=CLASSES)
llama = partial(transformer, "LlamaForCausalLM", use_cache=False)

WORKLOADS = {
    "bert_classify": Workload(bert_classifier, data.classification, packed_loss=packed.bert_classifier_loss),
    "bert_mlm": Workload(
        partial(transformer, "BertForMaskedLM"), data.masked_tokens, packed_loss=packed.bert_mlm_loss
    ),
    "llama_sft": Workload(llama, data.prompts_and_answers, packed_loss=packed.llama_loss),
    "zoo_bert": Workload(
        partial(
            zoo,
            "bert_classifier",
            vocab_size=text.VOCAB_SIZE,
            max_position_embeddings=data.LENGTH,
            hidden_size=WIDTH,
            num_hidden_layers=DEPTH,
            num_heads=HEADS,
            filter_size=FFN_WIDTH,
            num_labels=CLASSES,
            dropout_rate=0.1,
        ),
        data.classification,
        against_cpu_run=True,
    ),
    "zoo_t5": Workload(
        partial(
            zoo,
            "t5",
            src_vocab_size=text.VOCAB_SIZE,
            extra_ids=data.SENTINELS,
            d_model=WIDTH,
            encoder_num_hidden_layers=DEPTH,
            num_heads=HEADS,
            d_kv=WIDTH // HEADS,
            d_ff=FFN_WIDTH,
            dropout_rate=0.1,
        ),
        data.corrupted_spans,
        against_cpu_run=True,
    ),
    "bert_dynamic": Workload(
        bert_classifier,
        data.dynamic_classification,
        batch_size=16,
        log_steps=10,
        against_cpu_run=True,
        command_steps=data.DYNAMIC_BATCHES,
    ),
    "loop_bert_classify": Workload(bert_classifier, data.classification, own_loop="loss inside"),
    "loop_llama_sft": Workload(llama, data.prompts_and_answers, own_loop="loss inside"),
    "loop_loss_outside": Workload(bert_classifier, data.classification, own_loop="loss outside"),
    "gpt2_mini": Workload(
        partial(zoo, "gpt2", **GPT2_MINI), partial(data.random_tokens, 4096, 128), source="random"
    ),
    "gpt2_mini_dropout": Workload(
        partial(zoo, "gpt2", **GPT2_MINI | {"dropout_rate": 0.1}),
        partial(data.random_tokens, 4096, 128),
        source="random",
    ),
    "gpt2_small": Workload(
        partial(zoo, "gpt2", **GPT2_SMALL),
        partial(data.random_tokens, 50257, 256),
        batch_size=4,
        source="random",
    ),
    "llama_mini": Workload(
        # Three feed-forward matrices of this width hold as many weights as gpt2_mini's two.
        partial(llama, vocab_size=4096, num_hidden_layers=6, intermediate_size=688),
        partial(data.random_unshifted_tokens, 4096, 128),
        source="random",
    ),
    "resnet": Workload(
        partial(
            HuggingFace,
            "ResNetForImageClassification",
            layer_type="basic",
            depths=[2, 2, 2, 2],
            hidden_sizes=[64, 128, 256, 512],
            num_labels=CLASSES,
        ),
        partial(data.random_images, CLASSES),
        source="random",
    ),
    "fc_mnist": Workload(
        partial(zoo, "fc_mnist", hidden_size=50, depth=10),
        data.fashion_mnist,
        batch_size=128,
        optimizer={"optimizer_type": "SGD", "learning_rate": 0.001, "momentum": 0.9},
        source="fashion-mnist",
        log_steps=100,
    ),
}

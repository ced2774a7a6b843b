"""Loads the pretrained model that the params name, and adds LoRA to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import expanded
from csrun.user_input.messages import did_you_mean, first_line
from modelzoo.transformers.data_processing.preparing.sources import need
from modelzoo.transformers.data_processing.preparing.tokenization import load_tokenizer

if __package__:
    from .config import Lora, ModelConfig
else:
    from config import Lora, ModelConfig

# Each task's class in transformers, and its name in peft.
_TASKS = {
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "masked_lm": ("AutoModelForMaskedLM", None),
    "sequence_classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
}


def load_config(settings: ModelConfig) -> Any:
    transformers = need("transformers", "This model")
    with _explaining_errors(settings):
        config = transformers.AutoConfig.from_pretrained(_source(settings), trust_remote_code=False)
    for key, value in settings.config.items():
        if not hasattr(config, key):
            raise UserError(
                f"model.config: {settings.pretrained} has no {key}.{did_you_mean(key, config.to_dict())}"
            )
        try:
            setattr(config, key, value)
        except Exception as error:  # the config checks types, with exceptions of its own
            raise UserError(
                f"model.config.{key} cannot be {value!r}: {' '.join(str(error).split())}"
            ) from None
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    if settings.task == "causal_lm" and is_encoder and not getattr(config, "is_decoder", False):
        raise UserError(
            f"{settings.pretrained} is an encoder, so it would see the tokens that it should predict. Set "
            "model.task to masked_lm, or choose a decoder."
        )
    return config


def load_model(settings: ModelConfig, labels: Sequence[str]) -> Any:
    """The weights are float32, whatever type they were saved in."""
    config, (auto_class, peft_task) = load_config(settings), _TASKS[settings.task]
    if labels:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: n for n, name in enumerate(labels)}
        config.problem_type = "single_label_classification"
        if getattr(config, "pad_token_id", None) is None:  # a decoder needs it to find each row's last token
            config.pad_token_id = load_tokenizer(settings.pretrained).pad_id
    with _explaining_errors(settings):
        model, report = getattr(need("transformers", "This model"), auto_class).from_pretrained(
            _source(settings),
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    for name, saved, wanted in report["mismatched_keys"]:
        # A classifier may have had other classes.
        if not labels or (wanted[0], *saved[1:]) != (len(labels), *wanted[1:]):
            raise UserError(
                f"{settings.pretrained} has {name} of the shape {list(saved)}, but this run needs "
                f"{list(wanted)}. Check model.config and model.task."
            )
    if not settings.lora:
        return model
    new_weights = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if new_weights and not labels:
        raise UserError(
            f"{settings.pretrained} lacks {min(new_weights)}, which {settings.task} needs. Choose a model "
            "that was trained for this task, or remove model.lora."
        )
    new_layers = sorted({name.rpartition(".")[0] for name in new_weights})
    return _with_lora(model, settings.lora, peft_task, new_layers)


def _with_lora(model: Any, lora: Lora, task: str | None, new_layers: list[str]) -> Any:
    """New layers are trained in full, since their random weights would be in no file otherwise."""
    peft = need("peft", "model.lora")
    is_one_name = isinstance(lora.target_modules, str) and lora.target_modules.isidentifier()
    layers = [f".{name}" for name, _ in model.named_modules()]
    for name in [
        *(() if isinstance(lora.target_modules, str) else lora.target_modules),
        *lora.modules_to_save,
    ]:
        if not any(layer.endswith(f".{name}") for layer in layers):
            known = {layer.rpartition(".")[2] for layer in layers}
            raise UserError(f"model.lora: the model has no layer {name}.{did_you_mean(name, known)}")
    config = peft.LoraConfig(
        task_type=task,
        r=lora.r,
        lora_alpha=lora.lora_alpha or 2 * lora.r,
        lora_dropout=lora.lora_dropout or 0.0,
        target_modules=[lora.target_modules] if is_one_name else lora.target_modules,
        modules_to_save=[*lora.modules_to_save, *new_layers] or None,
    )
    try:
        return peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora does not fit this model: {first_line(error)}") from None


def _source(settings: ModelConfig) -> str:
    return str(expanded(settings.pretrained))


@contextmanager
def _explaining_errors(settings: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load model.pretrained, {settings.pretrained}, for {settings.task}: "
            f"{first_line(error)}\nGive a name on the Hugging Face hub, or a folder written by "
            f"save_pretrained.{mount_hint(_source(settings))}"
        ) from None

"""Loads a Hugging Face folder, with a whole causal model or a peft adapter, as lm-eval's own model class."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import AutoModelForCausalLM, AutoTokenizer

from csrun.checkpoint.names import some
from csrun.errors import UserError
from csrun.user_input.files import read_json
from csrun.user_input.messages import first_line
from modelzoo.tools.harness.language_model import Score, check_answer_fits, check_generation_fits

ADAPTER_CONFIG = "adapter_config.json"


class FolderLM(HFLM):
    """lm-eval's class, with messages in place of its assertions about a task's lengths."""

    def tok_encode(self, string: str, *args: Any, **kwargs: Any) -> list[int]:
        ids = super().tok_encode(string, *args, **kwargs)
        model: Any = self.model
        if (last := max(ids, default=0)) >= model.get_input_embeddings().weight.shape[0]:
            raise UserError(
                f"A task has the token {self.tokenizer.decode([last])}, but the model has no row for it. "
                "Give the tokenizer that the model was trained with as --tokenizer."
            )
        return ids

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> list[Score]:
        for _, _, continuation in requests:
            if not continuation:
                raise UserError("A task has an answer of no tokens. Check its doc_to_target and its choices.")
            check_answer_fits(len(continuation), self.max_length)
        return super()._loglikelihood_tokens(requests, *args, **kwargs)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        for request in requests:
            max_tokens = normalize_gen_kwargs(request.args[1], self.max_gen_toks)["max_gen_toks"]
            check_generation_fits(request.task_name, max_tokens, self.max_length)
        try:
            return super().generate_until(requests, disable_tqdm)
        except ValueError as error:  # how transformers refuses a setting
            raise UserError(
                f"Cannot generate: {first_line(error)}\nCheck the task's generation_kwargs."
            ) from None


def load_folder(folder: Path, tokenizer_name: str, device: str, batch_size: int) -> FolderLM:
    """Load the model for lm-eval, which by itself would score random values in place of missing weights."""
    model, tokenizer = _load_model(folder), _load_tokenizer(tokenizer_name)
    # Added tokens are not counted, since some models have no rows for those that text never holds.
    if tokenizer.vocab_size > (rows := model.get_input_embeddings().weight.shape[0]):
        raise UserError(
            f"The tokenizer {tokenizer_name} has {tokenizer.vocab_size} tokens, but the model in {folder} "
            f"has {rows}. Give the one that the model was trained with as --tokenizer."
        )
    model.tie_weights = lambda: None  # lm-eval ties them again, which fails if an adapter has its own head
    logging.getLogger(HFLM.__module__).addFilter(_is_not_about_loading)
    return FolderLM(model.to(device), "causal", tokenizer=tokenizer, batch_size=batch_size)


def _is_not_about_loading(record: logging.LogRecord) -> bool:
    """Drop lm-eval's warnings that it was given a model and not a name."""
    return "`pretrained`" not in record.getMessage()


def _load_model(folder: Path) -> Any:
    remedy = "It should be a causal language model, written by save_pretrained."
    if (folder / ADAPTER_CONFIG).exists():
        if not find_spec("peft"):
            raise UserError(f"{folder} is an adapter, which needs the package peft. Install it with pip.")
        adapter = read_json(folder / ADAPTER_CONFIG)
        if (task := adapter.get("task_type")) not in ("CAUSAL_LM", None):
            raise UserError(f"{folder} is an adapter with the task_type {task}. Give one for CAUSAL_LM.")
        base = adapter.get("base_model_name_or_path")
        remedy = f"Check its weights, and base_model_name_or_path in its {ADAPTER_CONFIG}, which is {base}."
        if adapter.get("num_virtual_tokens"):
            raise UserError(
                f"{folder} is a learned prompt, which cannot be scored. Give an adapter such as LoRA."
            )
        _load_checked(str(base), remedy)  # the report on an adapter leaves out its base model
    return _load_checked(str(folder), remedy)


def _load_checked(folder: str, remedy: str) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers, peft, safetensors and the hub each raise their own errors
        raise UserError(f"Cannot load the model in {folder}: {first_line(error)}\n{remedy}") from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{folder} lacks weights of {type(model).__name__}: {some(missing)}.\n{remedy}")
    if _sees_later_tokens(model):
        raise UserError(f"The model in {folder} is not causal: it sees the tokens to predict.\n{remedy}")
    if unused := sorted(key for key in report["unexpected_keys"] if key.endswith(".weight")):
        raise UserError(f"{folder} has weights that {type(model).__name__} lacks: {some(unused)}.\n{remedy}")
    return model


@torch.no_grad()
def _sees_later_tokens(model: Any) -> bool:
    """AutoModelForCausalLM also loads masked language models such as BERT, and leaves them bidirectional."""
    one, other = (model(torch.tensor([[3, later]])).logits[0, 0] for later in (4, 5))
    return bool((one - other).abs().max() > 1e-3)


def _load_tokenizer(name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) > len(tokenizer.all_special_ids):
            return tokenizer
        cause = "it has no vocabulary."
    except Exception as error:  # the hub client and the tokenizer libraries raise many exception types
        cause = first_line(error)
    raise UserError(
        f"Cannot load a tokenizer from {name}: {cause}\nSave the model's tokenizer in its folder, or give a "
        "Hugging Face name or folder as --tokenizer."
    )

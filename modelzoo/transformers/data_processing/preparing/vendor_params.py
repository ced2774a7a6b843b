"""Reads the Model Zoo's preprocessing params, of release 2.2 or 2.10, as prepare_data.py's flags."""

import logging
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.validation import validate
from csrun.user_input.yaml_file import read_yaml
from modelzoo.common.config import Section

from .records import CHUNK_LENGTH, RecordReader
from .sources import need
from .tokenization import Tokenizer, from_hugging_face, load_tokenizer

log = logging.getLogger(__name__)

MODES = ("LMData", "LMData_VSL", "Summarization", "Summarization_VSL")
_HOOKS = ("text", "prompt_completion_text", "prompt_completion_chat", "chat")


class _Data(Section):
    type: Literal["local", "huggingface"] = "local"
    source: str
    split: str | None = None


class _Setup(Section):
    no_effect = frozenset({"dataset_processor", "module"})

    input_dir: str | None = None
    metadata_files: str | list[str] | None = None
    data: _Data | None = None
    output_dir: str = "./output/"
    processes: NonNegativeInt = 0
    mode: Literal["pretraining", "finetuning"] | None = None
    data_splits: dict[str, dict[Literal["split_fraction"], float]] | None = None
    data_splits_dir: str | None = None


class _TokenizerFiles(Section):
    model_config = ConfigDict(extra="allow")

    vocab_file: str | None = None
    encoder_file: str | None = None


class _Truncation(Section):
    prompt_truncation_mode: Literal["keep_start", "keep_end"]
    max_turn_length: None = None


class _Options(Section):
    """The sections `processing` and `dataset`. Releases differ in which of the two has a key."""

    # These decide only how the files are written. Training shuffles as it reads.
    no_effect = frozenset(
        {"shuffle", "shuffle_seed", "write_in_batch", "resume_from_checkpoint", "display_pbar", "seed"}
        | {"max_chunk_size", "read_chunk_size", "write_chunk_size", "files_per_record", "output_name"}
        | {"write_remainder", "input_ids_dtype", "input_mask_dtype", "auth_token"}
    )

    tokenizer_type: str | None = None
    custom_tokenizer: str | None = None
    huggingface_tokenizer: str | None = None
    vocab_file: str | None = None
    encoder_file: str | None = None
    tokenizer_params: _TokenizerFiles = Field(default_factory=_TokenizerFiles)
    eos_id: NonNegativeInt | None = None
    pad_id: NonNegativeInt | None = None
    max_seq_length: PositiveInt = 2048
    min_sequence_len: NonNegativeInt = 10
    read_hook: str | None = None
    read_hook_kwargs: dict[str, Any] = Field(default_factory=dict)
    jsonl_key: str | None = None
    prompt_key: str | None = None
    completion_key: str | None = None
    multi_turn_key: str | None = None
    multi_turn_role_key: str | None = None
    multi_turn_content_key: str | None = None
    sep_token: str | None = None
    chat_template: str | None = None
    use_ftfy: bool | None = None
    ftfy_normalizer: Literal["NFC", "NFKC", "NFD", "NFKD"] = "NFC"
    use_vsl: bool = False
    pack_sequences: bool = True
    truncate_to_msl: _Truncation | None = None
    # Accepted only at the values that do nothing.
    short_seq_prob: float = Field(0, ge=0, le=0)
    wikitext_detokenize: Literal[False] = False
    inverted_mask: Literal[False] = False
    fold_long_doc: Literal[True] = True
    prompt_prefix: None = None
    completion_prefix: None = None


def read_vendor_params(path: Path, mode: str | None) -> tuple[dict[str, Any], Tokenizer]:
    """`mode` is the word that release 2.2 takes on the command line."""
    content = read_yaml(path)
    if unknown := content.keys() - {"setup", "processing", "dataset"}:
        raise UserError(
            f"{path} has the section {min(map(str, unknown))}. It should have setup, processing and dataset."
        )
    setup = validate(_Setup, content.get("setup"), f"{path}: setup")
    sections = [
        validate(_Options, content.get(name), f"{path}: {name}") for name in ("processing", "dataset")
    ]
    options = sections[0].model_copy(
        update={key: getattr(sections[1], key) for key in sections[1].model_fields_set}
    )
    named = str(mode or (content.get("setup") or {}).get("dataset_processor") or "")
    if not (setup.mode or named.removesuffix("Preprocessor").removeprefix("VSL").startswith(MODES)):
        raise UserError(f"{path} needs setup.mode, or one of {', '.join(MODES)} before --params.")
    tokenizer = _tokenizer(options, path)
    flags = _record_flags(options, tokenizer, path, is_text=setup.mode == "pretraining" or "LMData" in named)
    flags |= {
        "inputs": _inputs(setup, path),
        "split": setup.data.split if setup.data else None,
        "output_dir": expanded(setup.data_splits_dir or setup.output_dir),
        "eval_fraction": _eval_fraction(setup, path),
        "tokenizer": options.huggingface_tokenizer or options.tokenizer_type or options.custom_tokenizer,
        "max_sequence_length": options.max_seq_length,
        "min_sequence_len": options.min_sequence_len,
        "pack": options.use_vsl or "VSL" in named,
        "separate": not options.pack_sequences,
        "keep_empty_lines": True,
        "eos_id": options.eos_id,
        "pad_id": options.pad_id,
        # Release 2.10, which has `setup.mode`, repairs text by default.
        "ftfy": options.ftfy_normalizer
        if options.use_ftfy or (options.use_ftfy is None and setup.mode)
        else None,
    }
    return flags | ({"processes": setup.processes} if setup.processes else {}), tokenizer


def _record_flags(options: _Options, tokenizer: Tokenizer, path: Path, *, is_text: bool) -> dict[str, Any]:
    hook = (options.read_hook or "").rpartition(":")[2].removesuffix("_read_hook")
    if hook and hook not in _HOOKS:
        hooks = ", ".join(f"{name}_read_hook" for name in _HOOKS)
        raise UserError(f"{path}: csrun does not run the read_hook {options.read_hook}. It has {hooks}.")
    given = dict(options) | options.read_hook_kwargs | (options.read_hook_kwargs.get("data_keys") or {})
    names = {"text_key": "jsonl_key", "multi_turn_key": "messages_key"}
    names |= {"multi_turn_role_key": "role_key", "multi_turn_content_key": "content_key"}
    names |= {key: key for key in ("jsonl_key", "prompt_key", "completion_key", "chat_template")}
    flags = {ours: str(given[theirs]) for theirs, ours in names.items() if given.get(theirs)}
    flags["kind"] = (
        "text" if is_text else "chat" if hook == "chat" or "messages_key" in flags else "completion"
    )
    flags["too_long"] = options.truncate_to_msl.prompt_truncation_mode if options.truncate_to_msl else "drop"
    if options.truncate_to_msl:
        log.warning("truncate_to_msl keeps the start or the end of the whole record, and not of each turn.")
    if hook != "prompt_completion_chat":
        flags["sep_token"] = options.sep_token or getattr(tokenizer.loaded, "sep_token", None) or "<|sep|>"
    return flags | {"as_chat": hook == "prompt_completion_chat"}


def _inputs(setup: _Setup, path: Path) -> list[Path]:
    if source := setup.data.source if setup.data else setup.input_dir:
        return [Path(source)]
    if not (lists := setup.metadata_files):
        raise UserError(f"{path} names no data. Set setup.input_dir or setup.data.source.")
    names = lists.split(",") if isinstance(lists, str) else lists
    lines = (
        line
        for name in names
        for _, line in RecordReader().lines(expanded(name), CHUNK_LENGTH, lambda _: None)
    )
    return [Path(line.strip()) for line in lines if line.strip()]


def _eval_fraction(setup: _Setup, path: Path) -> Fraction:
    others = [split["split_fraction"] for name, split in (setup.data_splits or {}).items() if name != "train"]
    if len(others) > 1 or not 0 <= sum(others) < 1:
        raise UserError(
            f"{path}: csrun writes the splits train and eval. Give setup.data_splits at most those two."
        )
    return Fraction(str(sum(others)))


def _tokenizer(options: _Options, path: Path) -> Tokenizer:
    if options.huggingface_tokenizer:
        return load_tokenizer(options.huggingface_tokenizer)
    kind = (options.tokenizer_type or options.custom_tokenizer or "").lower()
    merges, encoder = (
        getattr(options, key) or getattr(options.tokenizer_params, key)
        for key in ("vocab_file", "encoder_file")
    )
    if not encoder or kind not in ("gpt2tokenizer", "neoxtokenizer"):
        raise UserError(
            f"{path} needs huggingface_tokenizer, or GPT2Tokenizer or NeoXTokenizer with its files."
        )
    tokenizers, transformers = need("tokenizers", path), need("transformers", path)
    try:
        if kind == "gpt2tokenizer":
            bpe = tokenizers.ByteLevelBPETokenizer(str(expanded(encoder)), str(expanded(merges or "")))
            core = tokenizers.Tokenizer.from_str(bpe.to_str())
        else:
            core = tokenizers.Tokenizer.from_file(str(expanded(encoder)))
    except Exception as error:  # the library raises plain Exceptions
        raise UserError(f"{path}: cannot load vocab_file and encoder_file: {error}") from None
    return from_hugging_face(
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>"), kind
    )

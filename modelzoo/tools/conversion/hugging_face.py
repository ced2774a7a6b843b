"""Reads and writes Hugging Face's files: config.json, and safetensors or torch weights, sharded or not."""

import json
import os
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from csrun import checkpoint
from csrun.checkpoint.errors import cause_of
from csrun.checkpoint.lazy import AnyTensor, identity, read
from csrun.errors import UserError
from csrun.user_input.files import read_json, regular
from modelzoo.tools.conversion.weight_names import Weights

CONFIG = "config.json"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".mdl", ".pt", ".pth", ".yaml")


@dataclass(frozen=True)
class ShardOptions:
    shard_bytes: int
    safetensors: bool


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if not found or not float(found[1]):
        raise UserError(f"--hf-shard-size is {text}, but it should be a size such as 10GB or 500MiB.")
    number, prefix, is_binary = found.groups()
    exponent = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** exponent)


def is_hub_name(path: Path) -> bool:
    """Whether `path` names a model on the hub. A mistyped path in an existing folder does not."""
    is_local = os.path.lexists(path) or (len(path.parts) > 1 and os.path.lexists(path.parent))
    return not is_local and bool(_HUB_NAME.fullmatch(str(path))) and path.suffix not in _FILE_SUFFIXES


def download(name: Path, *, with_weights: bool) -> Path:
    """Download the config and the first kind of weight file found. Return the folder in the hub's cache."""
    hub = _import_optional("huggingface_hub")
    try:
        folder = Path(hub.hf_hub_download(str(name), CONFIG)).parent
        for file in _WEIGHT_FILES if with_weights else ():
            try:
                path = Path(hub.hf_hub_download(str(name), file))
            except hub.errors.EntryNotFoundError:
                continue
            for shard in _shard_files(path):
                hub.hf_hub_download(str(name), shard.name)
            break
    except UserError:
        raise
    except Exception as error:  # the exception types depend on the client's version and HTTP library
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name} is no file or folder here, and the hub did not give it: {cause}") from None
    return folder


def is_hf_only(path: Path) -> bool:
    """Whether `path` is a folder, an index or a safetensors file, which `csrun.checkpoint` cannot read."""
    return path.is_dir() or path.suffix in (".json", ".safetensors")


def read_weights(path: Path) -> Weights:
    """Open the weights in a folder, an index or a single file. Their values are read lazily."""
    if path.is_dir():
        files = [path / name for name in _WEIGHT_FILES if (path / name).exists()]
        if not files:
            raise UserError(f"{path} holds no weights: it has none of {', '.join(_WEIGHT_FILES)}.")
        path = files[0]
    weights: Weights = {}
    for shard in _shard_files(path):
        load = _read_safetensors if shard.suffix == ".safetensors" else checkpoint.load_lazily
        content = load(shard)
        if not isinstance(content, dict) or not all(isinstance(each, AnyTensor) for each in content.values()):
            raise UserError(
                f"{shard} is not a Hugging Face checkpoint, which is all tensors. Check --src-fmt."
            )
        weights |= {str(name): tensor for name, tensor in content.items()}
    return weights


def write_folder(folder: Path, config: dict[str, Any], weights: Weights, layout: ShardOptions) -> None:
    """Write a folder that `from_pretrained` can load, with one shard in memory at a time."""
    folder.mkdir()
    stem, suffix = ("model", "safetensors") if layout.safetensors else ("pytorch_model", "bin")
    shards = _split_into_shards(weights, layout.shard_bytes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.{suffix}" if len(shards) > 1 else f"{stem}.{suffix}"
        weight_map |= dict.fromkeys(shard, file)
        _write_shard(folder / file, shard)
    if len(shards) > 1:
        size = sum(weights[name].nbytes for name in weight_map)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(folder / f"{stem}.{suffix}.index.json", index)
    write_json(folder / CONFIG, config)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _split_into_shards(weights: Weights, limit: int) -> list[Weights]:
    """Split into shards of `limit` bytes. A tied matrix is stored once, and transformers ties it again."""
    shards: list[Weights] = [{}]
    seen, size = set(), 0
    for name, tensor in weights.items():
        if identity(tensor) in seen and len(tensor.shape) > 1:
            continue
        seen.add(identity(tensor))
        if size and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_shard(path: Path, shard: Weights) -> None:
    tensors = {
        name: read(tensor).detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in shard.items()
    }
    if path.suffix == ".safetensors":
        try:
            _import_optional("safetensors.torch").save_file(tensors, path, {"format": "pt"})
        except _import_optional("safetensors").SafetensorError as error:
            raise OSError(str(error)) from None
    else:
        write_torch(tensors, path)


def write_torch(state: Any, path: Path) -> None:
    try:
        torch.save(state, path)
    except RuntimeError:  # how torch reports a failed write
        raise OSError("a write failed") from None


def _shard_files(path: Path) -> list[Path]:
    if path.suffix != ".json":
        return [path]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(
            f"{path} has no weight_map, so it is not an index of weights. Name the folder instead."
        )
    for file in weight_map.values():
        if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
            raise UserError(f"{path} names the shard {file!r}, which is not a file beside it.")
    return [path.parent / file for file in dict.fromkeys(weight_map.values())]


def _read_safetensors(path: Path) -> Weights:
    """Return the tensors as views of the memory-mapped file."""
    safetensors_error = _import_optional("safetensors").SafetensorError
    try:
        return _import_optional("safetensors.torch").load_file(regular(path))
    except OSError as error:
        raise UserError(
            f"Cannot read the checkpoint {path}: {error.strerror or error}. Check the path."
        ) from None
    except (safetensors_error, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot load {path}: it is truncated, a Git LFS pointer, or not safetensors "
            f"({cause_of(error)}). Download it again."
        ) from None


def _import_optional(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(
            f"This needs {module.partition('.')[0]}. Install csrun with its extra `hf`."
        ) from None

"""The vendor's HDF5 checkpoint format 0.5, which docs/checkpoints.md describes."""

import itertools
import json
import re
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, BinaryIO

import h5py
import numpy as np
import torch

import csrun
from csrun.checkpoint.datasets import CHECKSUMS, DTYPE_NAMED, STORED_AS, Datasets, changed
from csrun.checkpoint.lazy import AnyTensor, LazyTensor, identity, read
from csrun.checkpoint.tree import Damage, FormatError, flatten, unflatten

VERSION = 0.5
_VENDOR_RELEASE = "2.6.0"  # whose files ours are laid out like
_RENAMED = "__csrun_renamed__"
_STAND_IN = re.compile(r"__leaf_\d+__")

Record = dict[str, Any]


def write_hdf5(state: Any, target: BinaryIO, after_leaf: Callable[[], None]) -> None:
    spec, paths_and_values = flatten(state)
    leaves = [_storable(path, value) for path, value in paths_and_values]
    renamed = _rename_clashes([path for path, _ in paths_and_values])
    first_key: dict[Hashable, str] = {}
    texts: dict[str, str] = {}
    checksums: dict[str, int] = {}
    # From file version 1.8 attributes are indexed; before it, each new one scans all the others.
    with h5py.File(target, "w", libver=("v108", "v108")) as file:
        for index, (path, _) in enumerate(paths_and_values):
            key, value = renamed.get(str(index), path), leaves[index]
            if not isinstance(value, AnyTensor):
                record = _plain_record(value)
            elif (first := first_key.setdefault(identity(value), key)) != key:
                record = {"__TYPE__": "LinkedObject", "__NONE__": True, "__LINKED__": True, "key": first}
            else:
                record, checksums[key] = _write_tensor(file, key, read(value).detach().to_dense())
            name = f"{key}.__metadata__"
            texts[name] = json.dumps({"__spec__": flatten({key: 0})[0], "__objects__": [key], name: record})
            after_leaf()
        if renamed:
            texts[_RENAMED] = json.dumps(renamed)
        texts["__spec__"] = json.dumps(spec)
        attributes = file.attrs
        attributes.update(texts)
        attributes[CHECKSUMS] = json.dumps({"attributes": _checksum(texts), "datasets": checksums})
        attributes["__version__"] = VERSION
        attributes["__cstorch_version__"] = _VENDOR_RELEASE
        attributes["__csrun_version__"] = csrun.__version__
        attributes["__SUCCESS__"] = True


def _holds_state(name: str) -> bool:
    return name in ("__spec__", _RENAMED) or name.endswith(".__metadata__")


def _checksum(attributes: Mapping[str, Any]) -> int:
    checksum = 0
    for name in sorted(filter(_holds_state, attributes)):
        checksum = zlib.crc32(f"{name}\0{attributes[name]}\0".encode(errors="surrogateescape"), checksum)
    return checksum


def _storable(path: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.dtype not in STORED_AS:
            kind = "meta" if value.is_meta else "nested" if value.is_nested else value.dtype
            raise FormatError(f"'{path}' is a {kind} tensor. Convert it to an ordinary one, or leave it out.")
        return value
    if not isinstance(value, LazyTensor | str | int | float | None):
        raise FormatError(
            f"'{path}' is a {type(value).__name__}, and nothing is pickled. Convert it to tensors, numbers, "
            "strings or None, in dicts, lists or tuples."
        )
    return value


def _rename_clashes(paths: list[str]) -> dict[str, str]:
    """Stand-in keys, by leaf number, for paths that HDF5 would refuse or take for another."""
    groups = {path[:end] for path in paths for end, letter in enumerate(path) if letter == "/"}
    seen: set[str] = set()
    renamed = {}
    for index, path in enumerate(paths):
        parts = path.split("/")
        unfit = not path.isprintable() or len(path) > 4096 or "" in parts or "." in parts
        if unfit or path in seen or path in groups or _STAND_IN.fullmatch(parts[0]):
            renamed[str(index)] = f"__leaf_{index}__"
        seen.add(path)
    return renamed


def _plain_record(value: str | float | None) -> Record:
    if value is None:
        return {"__TYPE__": "NoneSerializer", "__NONE__": True}
    if isinstance(value, str):
        return {"__TYPE__": "StringSerializer", "__NONE__": True, "string_value": value}
    return {"__TYPE__": "ScalarSerializer", "__NONE__": True, "scalar_value": value}


def _write_tensor(file: h5py.File, key: str, tensor: torch.Tensor) -> tuple[Record, int]:
    record = {
        "__TYPE__": "TorchTensorSerializer",
        "__TORCH__": True,
        "__NUMPY__": True,
        "shapes": [list(tensor.shape)],
        "dtypes": [str(tensor.dtype)],
    }
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous().view(STORED_AS[tensor.dtype]).numpy()
    file.create_dataset(key, data=values).attrs.update(record)
    return record, zlib.crc32(values.data)


def read_attributes(file: h5py.File) -> dict[str, Any]:
    """The root attributes that say what the file holds. Each is one text or one number."""
    stored, room = file.attrs, file.id.get_filesize()
    attributes = {}
    for name in stored:
        if _holds_state(name) or name in (CHECKSUMS, "__version__", "__SUCCESS__"):
            if (entry := stored.get_id(name)).shape != () or entry.dtype.kind == "V":
                raise ValueError(f"{name} is not one text or number")
            value = stored[name]
            attributes[name] = value = value.decode() if isinstance(value, bytes) else value
            if isinstance(value, str) and (room := room - len(value)) < 0:  # they can all name the same one
                raise ValueError("its attributes are larger than the file")
    return attributes


def is_older(attributes: Mapping[str, Any]) -> bool:
    """Whether the file is in a format before this one. Any other file is refused."""
    if "__spec__" not in attributes:
        raise Damage("it is HDF5, but has no __spec__: it is not a checkpoint, or was never finished.")
    version = float(attributes.get("__version__", 0))
    if version > VERSION:
        raise FormatError(f"it is in format {version}, and csrun reads up to {VERSION}. Upgrade csrun.")
    # An older file's spec is hexadecimal. The version and the mark of success are written last.
    if version < VERSION and attributes["__spec__"][:1] != "[":
        return True
    if not attributes.get("__SUCCESS__"):
        raise Damage("the program that wrote it did not finish. Use an earlier checkpoint.")
    return False


def read_hdf5(datasets: Datasets, attributes: dict[str, Any]) -> Any:
    """The state, with lazy tensors. Other programs and csrun's first release write no checksums."""
    checksums = None
    if CHECKSUMS in attributes:
        written = json.loads(attributes[CHECKSUMS])
        if written["attributes"] != _checksum(attributes):
            raise changed("its names and plain values")
        checksums = written["datasets"]
    renamed = json.loads(attributes.get(_RENAMED, "{}"))
    numbers = itertools.count()
    loaded: dict[str, Any] = {}

    def read_leaf(path: str) -> Any:
        key = renamed.get(str(next(numbers)), path)
        stored_key, record = _record(json.loads(attributes.pop(f"{key}.__metadata__")), key)
        loaded[key] = loaded[stored_key] = _read_value(datasets, stored_key, record, loaded, checksums)
        return loaded[key]

    return unflatten(json.loads(attributes["__spec__"]), read_leaf)


def _record(metadata: Record, key: str) -> tuple[str, Record]:
    """A lazily held tensor wraps the record of its values, which may lie under a key of their own."""
    objects = metadata.get("__objects__") or [key]
    if len(objects) == 1 and f"{objects[0]}.__metadata__" in metadata:
        key = objects[0]
    record = metadata[f"{key}.__metadata__"]
    while isinstance(record, list):
        record = [part for part in record if part and isinstance(part, dict | list)][-1]
    return key, record


def _read_value(
    datasets: Datasets, key: str, record: Record, loaded: dict[str, Any], checksums: dict[str, int] | None
) -> Any:
    match kind := record.get("__TYPE__"):
        case "DeferredFullTensor":
            return datasets.constant(record["shape"], DTYPE_NAMED[record["dtype"]], record["fill_value"])
        case "LinkedObject":
            return loaded[record["key"]]
        case "ScalarSerializer":
            return record["scalar_value"]
        case "StringSerializer":
            return record["string_value"]
        case "NoneSerializer":
            return None
        case _ if kind in ("TorchTensorSerializer", "DeferredTorchTensor") or record.get("__NUMPY__"):
            return _tensor(datasets, key, record, None if checksums is None else checksums[key])
    what = "a pickled object, which could run code" if kind == "ObjectSerializer" else f"stored as {kind}"
    raise FormatError(
        f"'{key}' is {what}. Load the file with the program that wrote it, and save only its tensors and "
        "plain values."
    )


def _tensor(datasets: Datasets, key: str, record: Record, checksum: int | None) -> LazyTensor:
    """The record of a NumPy array names no torch dtype."""
    named = str(record.get("dtypes", [""])[0])
    dtype = DTYPE_NAMED[named] if named.startswith("torch.") else None
    try:
        tensor = datasets.tensor(key, dtype, checksum)
        if [list(tensor.shape)] != record.get("shapes", [list(tensor.shape)]):
            raise ValueError(f"'{key}' does not hold the values that its record describes")
    except ValueError as error:
        if checksum is None:
            raise
        raise Damage(
            f"it is damaged or was edited: {error}. Use another checkpoint. To change a tensor's shape or "
            "type, use cbtorch.load and cbtorch.save."
        ) from None
    return tensor

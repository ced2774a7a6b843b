"""Writes and reads the vendor's HDF5 checkpoint format 0.5, which docs/checkpoints.md describes.

Each tensor is a dataset. The nesting, the plain values and a record for each leaf are JSON in the file's root
attributes.
"""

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
from csrun.checkpoint.errors import DamageError, FormatError
from csrun.checkpoint.hdf5_tensors import CHECKSUMS, DTYPE_BY_NAME, STORED_AS, TensorReader, checksum_error
from csrun.checkpoint.lazy import AnyTensor, LazyTensor, identity, read
from csrun.checkpoint.tree import flatten, unflatten

VERSION = 0.5
_VENDOR_RELEASE = "2.6.0"  # the release whose file layout csrun follows
_RENAMED = "__csrun_renamed__"
_PLACEHOLDER_KEY = re.compile(r"__leaf_\d+__")

LeafRecord = dict[str, Any]


def write_hdf5(state: Any, target: BinaryIO, after_leaf: Callable[[], None]) -> None:
    """Write `state` to an open file, and call `after_leaf` after each of its values."""
    spec, leaves = storable_leaves(state)
    renamed = _rename_clashes([path for path, _ in leaves])
    first_key: dict[Hashable, str] = {}  # a tied tensor is stored once, under its first key
    texts: dict[str, str] = {}
    checksums: dict[str, int] = {}
    # File version 1.8 indexes the attributes. Before it, adding an attribute scans all the others.
    with h5py.File(target, "w", libver=("v108", "v108")) as file:
        for index, (path, value) in enumerate(leaves):
            key = renamed.get(str(index), path)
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


def storable_leaves(state: Any) -> tuple[list[Any], list[tuple[str, Any]]]:
    spec, leaves = flatten(state)
    return spec, [(path, _to_storable(path, value)) for path, value in leaves]


def _is_state_attribute(name: str) -> bool:
    return name in ("__spec__", _RENAMED) or name.endswith(".__metadata__")


def _checksum(attributes: Mapping[str, Any]) -> int:
    checksum = 0
    for name in sorted(filter(_is_state_attribute, attributes)):
        checksum = zlib.crc32(f"{name}\0{attributes[name]}\0".encode(errors="surrogateescape"), checksum)
    return checksum


def _to_storable(path: str, value: Any) -> Any:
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
    """Placeholder keys, by leaf number, for the paths that are invalid in HDF5 or clash with another."""
    groups = {path[:end] for path in paths for end, letter in enumerate(path) if letter == "/"}
    seen: set[str] = set()
    renamed = {}
    for index, path in enumerate(paths):
        parts = path.split("/")
        is_invalid = not path.isprintable() or len(path) > 4096 or "" in parts or "." in parts
        if is_invalid or path in seen or path in groups or _PLACEHOLDER_KEY.fullmatch(parts[0]):
            renamed[str(index)] = f"__leaf_{index}__"
        seen.add(path)
    return renamed


def _plain_record(value: str | float | None) -> LeafRecord:
    if value is None:
        return {"__TYPE__": "NoneSerializer", "__NONE__": True}
    if isinstance(value, str):
        return {"__TYPE__": "StringSerializer", "__NONE__": True, "string_value": value}
    return {"__TYPE__": "ScalarSerializer", "__NONE__": True, "scalar_value": value}


def _write_tensor(file: h5py.File, key: str, tensor: torch.Tensor) -> tuple[LeafRecord, int]:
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
    """Read the root attributes that describe the checkpoint. Each must be one string or one number."""
    stored, bytes_left = file.attrs, file.id.get_filesize()
    attributes = {}
    for name in stored:
        if not (_is_state_attribute(name) or name in (CHECKSUMS, "__version__", "__SUCCESS__")):
            continue
        header = stored.get_id(name)
        if header.shape != () or header.dtype.kind == "V":
            raise ValueError(f"{name} is not one text or number")
        value = stored[name]
        if isinstance(value, bytes):
            value = value.decode()
        if isinstance(value, str):
            bytes_left -= len(value)
        if bytes_left < 0:  # many attributes can point to the same long string
            raise ValueError("its attributes are larger than the file")
        attributes[name] = value
    return attributes


def is_legacy(attributes: Mapping[str, Any]) -> bool:
    """Whether the file's format is older than 0.5. Raises for a newer, unfinished or unrelated file."""
    if "__spec__" not in attributes:
        raise DamageError("it is HDF5, but has no __spec__: it is not a checkpoint, or was never finished.")
    version = float(attributes.get("__version__", 0))
    if version > VERSION:
        raise FormatError(f"it is in format {version}, and csrun reads up to {VERSION}. Upgrade csrun.")
    # An unfinished file has no version either, so check the spec too: a legacy one is hexadecimal, not JSON.
    if version < VERSION and attributes["__spec__"][:1] != "[":
        return True
    if not attributes.get("__SUCCESS__"):
        raise DamageError("the program that wrote it did not finish. Use an earlier checkpoint.")
    return False


def read_hdf5(reader: TensorReader, attributes: dict[str, Any]) -> Any:
    """Return the state, with lazy tensors. The checksums are optional, since the vendor writes none."""
    checksums = None
    if CHECKSUMS in attributes:
        written = json.loads(attributes[CHECKSUMS])
        if written["attributes"] != _checksum(attributes):
            raise checksum_error("its names and plain values")
        checksums = written["datasets"]
    renamed = json.loads(attributes.get(_RENAMED, "{}"))
    leaf_numbers = itertools.count()
    loaded: dict[str, Any] = {}

    def read_leaf(path: str) -> Any:
        key = renamed.get(str(next(leaf_numbers)), path)
        stored_key, record = _find_record(json.loads(attributes.pop(f"{key}.__metadata__")), key)
        loaded[key] = loaded[stored_key] = _read_value(reader, stored_key, record, loaded, checksums)
        return loaded[key]

    return unflatten(json.loads(attributes["__spec__"]), read_leaf)


def _find_record(metadata: LeafRecord, key: str) -> tuple[str, LeafRecord]:
    """Return the key under which a leaf's value is stored, and the leaf's record.

    For a deferred tensor the vendor nests that record in lists, and may use a key other than the leaf's.
    """
    objects = metadata.get("__objects__") or [key]
    if len(objects) == 1 and f"{objects[0]}.__metadata__" in metadata:
        key = objects[0]
    record = metadata[f"{key}.__metadata__"]
    while isinstance(record, list):
        record = [part for part in record if part and isinstance(part, dict | list)][-1]
    return key, record


def _read_value(
    reader: TensorReader,
    key: str,
    record: LeafRecord,
    loaded: dict[str, Any],
    checksums: dict[str, int] | None,
) -> Any:
    match kind := record.get("__TYPE__"):
        case "DeferredFullTensor":
            return reader.constant(record["shape"], DTYPE_BY_NAME[record["dtype"]], record["fill_value"])
        case "LinkedObject":
            return loaded[record["key"]]
        case "ScalarSerializer":
            return record["scalar_value"]
        case "StringSerializer":
            return record["string_value"]
        case "NoneSerializer":
            return None
        case _ if kind in ("TorchTensorSerializer", "DeferredTorchTensor") or record.get("__NUMPY__"):
            return _read_tensor(reader, key, record, None if checksums is None else checksums[key])
    what = "a pickled object, which could run code" if kind == "ObjectSerializer" else f"stored as {kind}"
    raise FormatError(
        f"'{key}' is {what}. Load the file with the program that wrote it, and save only its tensors and "
        "plain values."
    )


def _read_tensor(reader: TensorReader, key: str, record: LeafRecord, checksum: int | None) -> LazyTensor:
    dtype_name = str(record.get("dtypes", [""])[0])
    dtype = DTYPE_BY_NAME[dtype_name] if dtype_name.startswith("torch.") else None  # None for a NumPy array
    try:
        tensor = reader.tensor(key, dtype, checksum)
        if [list(tensor.shape)] != record.get("shapes", [list(tensor.shape)]):
            raise ValueError(f"'{key}' does not hold the values that its record describes")
    except ValueError as error:
        if checksum is None:
            raise
        raise DamageError(
            f"it is damaged or was edited: {error}. Use another checkpoint. To change a tensor's shape or "
            "type, use cbtorch.load and cbtorch.save."
        ) from None
    return tensor

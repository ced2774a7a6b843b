"""The vendor's HDF5 checkpoint format 0.5, which docs/checkpoints.md describes."""

import itertools
import json
import re
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

import h5py
import hdf5plugin  # noqa: F401  (registers LZ4, with which the vendor compresses)
import numpy as np
import torch

import csrun
from csrun.state.checkpoint_lazy import AnyTensor, LazyTensor, identity, read
from csrun.state.checkpoint_tree import FormatError, flatten, unflatten

VERSION = 0.5
_VENDOR_RELEASE = "2.6.0"  # whose files ours are laid out like
_RENAMED = "__csrun_renamed__"
_STAND_IN = re.compile(r"__leaf_\d+__")

_NUMPY_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
# NumPy has no bfloat16 or float8, so their bits are stored as integers.
_STORED_AS: dict[torch.dtype, torch.dtype] = {
    **{getattr(torch, name): getattr(torch, name) for name in _NUMPY_DTYPES.split()},
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}
_DTYPE_NAMED = {str(dtype): dtype for dtype in _STORED_AS}

Record = dict[str, Any]


def write_hdf5(state: Any, target: BinaryIO, after_leaf: Callable[[], None]) -> None:
    spec, paths_and_values = flatten(state)
    leaves = [_storable(path, value) for path, value in paths_and_values]
    renamed = _rename_clashes([path for path, _ in paths_and_values])
    first_key: dict[Hashable, str] = {}
    # From file version 1.8 attributes are indexed; before it, each new one scans all the others.
    with h5py.File(target, "w", libver=("v108", "v108")) as file:
        attributes = file.attrs
        for index, (path, _) in enumerate(paths_and_values):
            key, value = renamed.get(str(index), path), leaves[index]
            if not isinstance(value, AnyTensor):
                record = _plain_record(value)
            elif (first := first_key.setdefault(identity(value), key)) != key:
                record = {"__TYPE__": "LinkedObject", "__NONE__": True, "__LINKED__": True, "key": first}
            else:
                record = _write_tensor(file, key, read(value).detach().to_dense())
            name = f"{key}.__metadata__"
            attributes[name] = json.dumps(
                {"__spec__": flatten({key: 0})[0], "__objects__": [key], name: record}
            )
            after_leaf()
        if renamed:
            attributes[_RENAMED] = json.dumps(renamed)
        attributes["__spec__"] = json.dumps(spec)
        attributes["__version__"] = VERSION
        attributes["__cstorch_version__"] = _VENDOR_RELEASE
        attributes["__csrun_version__"] = csrun.__version__
        attributes["__SUCCESS__"] = True


def _storable(path: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.dtype not in _STORED_AS:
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


def _write_tensor(file: h5py.File, key: str, tensor: torch.Tensor) -> Record:
    record = {
        "__TYPE__": "TorchTensorSerializer",
        "__TORCH__": True,
        "__NUMPY__": True,
        "shapes": [list(tensor.shape)],
        "dtypes": [str(tensor.dtype)],
    }
    values = tensor.cpu().resolve_conj().resolve_neg().view(_STORED_AS[tensor.dtype]).numpy()
    file.create_dataset(key, data=values).attrs.update(record)
    return record


def read_hdf5(source: BinaryIO) -> Any:
    with h5py.File(source, "r") as file:
        attributes = file.attrs
        _check_version(attributes)
        renamed = json.loads(attributes.get(_RENAMED, "{}"))
        numbers = itertools.count()
        loaded: dict[str, Any] = {}

        def read_leaf(path: str) -> Any:
            key = renamed.get(str(next(numbers)), path)
            name = f"{key}.__metadata__"
            loaded[key] = _read_value(file, key, json.loads(attributes[name])[name], loaded)
            return loaded[key]

        return unflatten(json.loads(attributes["__spec__"]), read_leaf)


def _check_version(attributes: h5py.AttributeManager) -> None:
    if "__spec__" not in attributes:
        raise FormatError("it is HDF5, but has no __spec__: it is not a checkpoint, or was never finished.")
    version = float(attributes.get("__version__", 0))
    if version < VERSION:
        raise FormatError(
            f"it is in an older HDF5 format ({version or 'unnumbered'}), and csrun reads format {VERSION}. "
            "Load it with the Cerebras release that wrote it, and write it again with torch.save."
        )
    if version != VERSION:
        raise FormatError(f"it is in format {version}, and csrun reads format {VERSION}. Upgrade csrun.")
    if not attributes.get("__SUCCESS__"):
        raise FormatError("the program that wrote it did not finish. Use an earlier checkpoint.")


def _read_value(file: h5py.File, key: str, record: Record, loaded: dict[str, Any]) -> Any:
    match kind := record.get("__TYPE__"):
        case "TorchTensorSerializer":
            return _read_tensor(file, key, record)
        case "LinkedObject":
            return loaded[record["key"]]
        case "ScalarSerializer":
            return record["scalar_value"]
        case "StringSerializer":
            return record["string_value"]
        case "NoneSerializer":
            return None
    what = "a pickled object, which could run code" if kind == "ObjectSerializer" else f"stored as {kind}"
    raise FormatError(
        f"'{key}' is {what}. Load the file with the program that wrote it, and save only its tensors and "
        "plain values."
    )


def _read_tensor(file: h5py.File, key: str, record: Record) -> torch.Tensor:
    dataset = _own_dataset(file, key)
    dtype = _DTYPE_NAMED[record["dtypes"][0]]
    if list(dataset.shape) != record["shapes"][0] or (dataset.size and not dataset.id.get_storage_size()):
        raise ValueError(f"'{key}' does not hold the values that its record describes")
    values = dataset[...]
    tensor = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if tensor.element_size() != dtype.itemsize or (_STORED_AS[dtype] == dtype and tensor.dtype != dtype):
        raise ValueError(f"'{key}' holds {tensor.dtype}, not {dtype}")
    return tensor.view(dtype)


def _own_dataset(file: h5py.File, key: str) -> h5py.Dataset:
    """The dataset, if no step to its bytes leaves this file. A soft link could lead to one that does."""
    outside = FormatError(
        f"'{key}' is a link, which could lead to another file. Store the values themselves."
    )
    item = file
    for part in filter(None, key.split("/")):
        if item.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
            raise outside
        item = item[part]
    if item.external or item.is_virtual:
        raise outside
    return item

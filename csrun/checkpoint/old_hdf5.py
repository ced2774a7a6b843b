"""The vendor's HDF5 formats up to 0.4. Their nesting is a pickle, so only the datasets' names are used."""

from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np
import torch

from csrun.checkpoint.datasets import Datasets, dtype_of
from csrun.checkpoint.lazy import LazyTensor
from csrun.checkpoint.tree import FormatError

_STEP = "global_step"
_OTHER_ENTRIES = """
    global_step optimizer lr_scheduler amp scaler grad_scaler dataloader sparsity state_version __metadata__
"""
_TENSORS = ("TorchTensorH5Type", "NumpyArrayH5Type", "ScalarH5Type", "")
_CONSTANTS = ("DeferredFullTensor", "FullTensorH5Type")


def read_old_hdf5(datasets: Datasets) -> tuple[dict[str, Any], list[str]]:
    """The weights and the step, and the names of the entries that are left out."""
    keys = {unquote(key): key for key in datasets.file}
    is_bare = not any(name.startswith("model.") for name in keys)  # the file is one state_dict
    weights: dict[str, LazyTensor] = {}
    state: dict[str, Any] = {"model": weights}
    left_out: dict[str, None] = {}
    seen: dict[h5py.h5d.DatasetID, LazyTensor] = {}  # tied weights are hard links to one dataset
    for name, key in keys.items():
        entry = name.partition(".")[0]
        if name == _STEP:
            state[_STEP] = _step(datasets, key)
        elif entry != "model" and (not is_bare or entry in _OTHER_ENTRIES.split()):
            left_out[entry] = None
        elif weight := _tensor(datasets, key := _followed(datasets, key)):
            weights[name.removeprefix("model.")] = seen.setdefault(datasets.own(key).id, weight)
        elif not _is(datasets.own(key), "NoneH5Type", "is_none"):
            left_out[name] = None
    if not weights:
        raise FormatError("it is in an older HDF5 format, of which csrun reads the weights, and it has none.")
    return state, list(left_out)


def _step(datasets: Datasets, key: str) -> Any:
    step = _tensor(datasets, _followed(datasets, key))
    if step is None or step.nbytes != step.dtype.itemsize:
        raise FormatError(f"its {_STEP} is not a number.")
    return step.read().item()


def _followed(datasets: Datasets, key: str) -> str:
    """The key that a reference within the file leads to."""
    attributes = datasets.own(key).attrs
    return _text(attributes["key"]) if attributes.get("link_to_self") else key


def _tensor(datasets: Datasets, key: str) -> LazyTensor | None:
    dataset = datasets.own(key)
    attributes = dataset.attrs
    if "filepath" in attributes:
        raise FormatError(
            f"the values of '{unquote(key)}' are in another file, which is not followed. "
            "Load it with the Cerebras release that wrote it, and write it again with torch.save."
        )
    if _is(dataset, "DeferredGraphTensor", "jit_graph"):
        raise FormatError(
            f"'{unquote(key)}' holds no values, only the Cerebras program that would make them. "
            "Use a checkpoint from after the first step."
        )
    is_constant = _kind(dataset) in _CONSTANTS or attributes.get("is_constructible")
    if not is_constant and (_kind(dataset) not in _TENSORS or dataset.shape is None):
        return None
    dtype = torch.bfloat16 if attributes.get("is_bfloat16") else dtype_of(dataset)
    if is_constant:
        return datasets.constant(attributes["shape"], dtype, np.asarray(attributes.get("fill_value")).item())
    return datasets.tensor(key, dtype)


def _is(dataset: h5py.Dataset, kind: str, untyped_marker: str) -> bool:
    return _kind(dataset) == kind or untyped_marker in dataset.attrs


def _kind(dataset: h5py.Dataset) -> str:
    return _text(dataset.attrs.get("__H5_TYPE__", ""))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value

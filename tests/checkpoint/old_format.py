"""Files laid out as the vendor's HDF5 formats up to 0.4 are."""

from urllib.parse import quote

import h5py
import hdf5plugin
import torch


def write_old(path, weights, step=0, version=0.4):
    is_typed = version in (0.3, 0.4)
    with h5py.File(path, "w") as file:
        file.attrs["__spec__"] = "80049500"
        if version:
            file.attrs["__version__"] = version
        tensors = {f"model.{name}": tensor for name, tensor in weights.items()}
        for name, tensor in (tensors | {"optimizer.state.0.exp_avg": torch.ones(2)}).items():
            is_bfloat16 = tensor.dtype == torch.bfloat16
            values = (tensor.view(torch.uint16) if is_bfloat16 else tensor).numpy()
            compression = hdf5plugin.LZ4() if tensor.dim() else {}
            dataset = file.create_dataset(quote(name, safe=""), data=values, **compression)
            dataset.attrs["is_bfloat16"] = is_bfloat16
            dataset.attrs.update({"__H5_TYPE__": "TorchTensorH5Type"} if is_typed else {})
        for name in ("global_step", "lr_scheduler.last_epoch"):
            marker = {"__H5_TYPE__": "ScalarH5Type"} if is_typed else {"is_scalar": True}
            file.create_dataset(name, data=step).attrs.update(marker)


def add_marker(file, name, **attributes):
    file.create_dataset(name, data=h5py.Empty("f")).attrs.update(attributes)

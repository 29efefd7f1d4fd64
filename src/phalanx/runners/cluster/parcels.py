"""What travels to and from workers. It is pickled, as Ray itself trusts all its members."""

import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray import cloudpickle
from torch import Tensor

from phalanx.compressors import base
from phalanx.core.code import USER_MODULE
from phalanx.kernels.jit import Array

_BULK_BYTES = 100_000


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # PyTorch's own pickling is far slower, and sends the whole storage behind a view.
        if type(value) is Tensor and value.dtype != torch.bfloat16 and not value.is_sparse:
            return _tensor, (value.numpy(force=True), value.is_cuda)
        if value is base.DENSE:  # methods recognise it by identity
            return getattr, (base, "DENSE")
        # A file that the user named is not a module that a worker could import.
        if (module := str(getattr(value, "__module__", ""))).startswith(USER_MODULE):
            cloudpickle.register_pickle_by_value(sys.modules[module])
        return super().reducer_override(value)


def _tensor(array: Array, on_gpu: bool) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.cuda() if on_gpu else tensor


def pack(value: Any, bulk: list[Array] | None = None) -> bytes:
    """`value` as it is now. Given `bulk`, large arrays go there uncopied, for Ray to carry."""

    def stays_inside(content: pickle.PickleBuffer) -> bool:
        if bulk is None or content.raw().nbytes < _BULK_BYTES:
            return True
        bulk.append(np.frombuffer(content.raw(), np.uint8))
        return False

    parcel = io.BytesIO()
    _Pickler(parcel, pickle.HIGHEST_PROTOCOL, stays_inside).dump(value)
    return parcel.getvalue()


def unpack(parcel: bytes, bulk: Sequence[Array] = ()) -> Any:
    # Ray's arrays are read-only.
    return pickle.loads(parcel, buffers=[array.copy().data for array in bulk])

"""Checking the tensors that users' code returns, since kernels trust the shapes they are given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def mismatch(value: Any, shapes: Sequence[Sequence[int]], dtype: torch.dtype | None) -> str:
    """What is wrong with `value`, if anything.

    >>> mismatch(torch.zeros(1, 3), [(3,)], None)
    'gave shape [1, 3], not [3]'
    """
    if not isinstance(value, Tensor):
        return f"gave {type(value).__module__}.{type(value).__name__}, not a tensor"
    if value.shape not in shapes:
        return f"gave shape {list(value.shape)}, not {' or '.join(str(list(s)) for s in shapes)}"
    return "" if dtype in (None, value.dtype) else f"gave {value.dtype}, not {dtype}"

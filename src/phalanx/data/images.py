"""Array files: the idx format of MNIST, and NumPy's `.npz`."""

import io
import math
import zipfile
from pathlib import Path

import numpy as np

from phalanx.core.errors import InputError
from phalanx.data.arrays import from_pair
from phalanx.data.files import read_bytes
from phalanx.data.source import Numbers, Source
from phalanx.kernels.jit import Array

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NPZ_NAMES = [("x", "y"), ("features", "labels"), ("images", "labels"), ("data", "target")]


def read_idx(path: Path) -> Numbers:
    """An images file and the labels file beside it. Bytes are scaled to [0, 1]."""
    images = _read_idx_array(path)
    if "images" not in path.name or images.ndim < 2:
        raise InputError(f"{path}: name the images file, such as train-images-idx3-ubyte.gz")
    name = path.name.replace("images", "labels").replace(f"idx{images.ndim}", "idx1")
    labels = _read_idx_array(path.with_name(name))
    if images.dtype == np.uint8:
        images = images / np.float32(255)
    return Numbers(images[:, None] if images.ndim == 3 else images, labels, str(path))


def _read_idx_array(path: Path) -> Array:
    content = read_bytes(path)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES:
        raise InputError(f"{path} is not an idx file")
    dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[i : i + 4]) for i in range(4, start, 4)]
    if len(content) != start + math.prod(shape) * dtype.itemsize:
        raise InputError(f"{path}: the file's length does not match its shape {shape}")
    values = np.frombuffer(content, dtype, offset=start)
    return values.astype(dtype.newbyteorder("=")).reshape(shape)


def read_npz(path: Path) -> Source:
    """A pair of arrays under one of the usual pairs of names, in any letter case."""
    content = read_bytes(path)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable .npz file: {error}") from None
    for features, labels in [*_NPZ_NAMES, ("arr_0", "arr_1")]:
        if features in arrays and labels in arrays:
            return from_pair(arrays[features], arrays[labels], str(path))
    wanted = ", ".join(" and ".join(pair) for pair in _NPZ_NAMES)
    raise InputError(f"{path} holds the arrays {', '.join(arrays)}; expected {wanted}")

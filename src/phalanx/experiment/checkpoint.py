"""One checkpoint format for every method: the tensors of both halves, and the record so far."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError

from phalanx.core.errors import InputError
from phalanx.core.messages import Arrays
from phalanx.experiment.folder import FORMAT_VERSION, RunFolder

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    arrays: Arrays
    record: dict[str, Any]
    """JSON values."""

    def save(self, folder: RunFolder, name: str = CHECKPOINT) -> None:
        # A tensor with several names is stored once, and comes back as one object: runners go by
        # identity to tell what a party has already been sent.
        stored = {id(array): key for key, array in self.arrays.items()}
        names = {key: stored[id(array)] for key, array in self.arrays.items()}
        record = {"format_version": FORMAT_VERSION, "names": names, **self.record}
        # Cloning separates tensors that share memory, which the format does not allow.
        arrays = {key: self.arrays[key].cpu().contiguous().clone() for key in stored.values()}
        arrays["record"] = _as_tensor(json.dumps(record).encode())
        arrays["digest"] = _digest(arrays)
        folder.write(name, safetensors.torch.save(arrays), private=True)

    @classmethod
    def load(cls, folder: RunFolder, device: str = "cpu", name: str = CHECKPOINT) -> Self | None:
        """The folder's checkpoint, or `None` if the run never wrote one."""
        path = folder.path / name
        if not path.exists():
            return None
        try:
            arrays = safetensors.torch.load(path.read_bytes())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise InputError(f"{path} is damaged or unreadable: {error}") from None
        digest = arrays.pop("digest", None)
        if digest is None or not torch.equal(digest, _digest(arrays)):
            raise InputError(f"{path} is damaged: its content does not match its checksum")
        record = json.loads(arrays.pop("record").numpy().tobytes())
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer version of Phalanx")
        arrays = {key: array.to(device, copy=True) for key, array in arrays.items()}
        return cls({key: arrays[stored] for key, stored in record.pop("names").items()}, record)


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _digest(arrays: Arrays) -> torch.Tensor:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{tuple(array.shape)}".encode())
        digest.update(array.reshape(-1).numpy().data)
    return _as_tensor(digest.digest())

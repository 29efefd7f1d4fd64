"""Stretching a secret into keys and into long random arrays."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from phalanx.kernels.jit import Array

BLOCK_BYTES = 2**17
"""Small enough to be used while it is still in the cache."""
_ZEROS = memoryview(bytes(BLOCK_BYTES))


def derive(secret: bytes, purpose: bytes) -> bytes:
    """A 256-bit key for one purpose."""
    return HKDF(hashes.SHA256(), 32, salt=None, info=b"phalanx " + purpose).derive(secret)


class Keystream:
    """AES-256 in counter mode. It cannot be copied or pickled, so it never repeats."""

    def __init__(self, secret: bytes) -> None:
        cipher = Cipher(algorithms.AES(derive(secret, b"stream")), modes.CTR(bytes(16)))
        self._encryptor = cipher.encryptor()

    def fill(self, out: Array) -> Array:
        """Overwrite a contiguous array of at most `BLOCK_BYTES` with the next bytes."""
        self._encryptor.update_into(_ZEROS[: out.nbytes], out.view(np.uint8).data)
        return out

"""What a site decides for itself, whatever the experiment says."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.messages import Request
from phalanx.kernels.jit import Indices

PROOF_BYTES = 1022
LEDGER_NAME = "ledger.jsonl"
"""Where a run folder keeps the accounts of its simulated parties, or of its coordinator."""


class Identity(Protocol):
    """Binds masking keys to parties, so that the coordinator cannot pass off keys of its own."""

    def sign(self, message: bytes) -> bytes:
        """A proof, of at most `PROOF_BYTES`, that this party wrote `message`."""

    def verify(self, party: int, message: bytes, proof: bytes) -> bool:
        """Whether `party` made `proof` for `message`. It must survive any bytes."""


@dataclass(frozen=True)
class Terms:
    """A site's ledger, floor and identity. None of them comes from the coordinator."""

    ledger: Path | None = None
    """One file for each data set, which outlives run folders. `None` keeps accounts in memory."""
    max_epsilon: float | None = None
    """The most that all the runs in the ledger may spend together, by the party's own noise."""
    require_secure_aggregation: bool = False
    identity: Identity | None = None
    resumed: bool = False
    """Whether an earlier process of this site may have answered some of the run's rounds."""
    simulated: bool = False
    """One person holds every party's rows: keys need no proof, and test files are public."""
    tamper: Callable[[Request, Indices, Tensor], Tensor] | None = None
    """Lets a simulation's attackers replace their `[k, d]` vectors before those are masked."""

    def __post_init__(self) -> None:
        if self.max_epsilon is not None and not self.max_epsilon > 0:
            raise InputError(f"--max-epsilon must be positive, not {self.max_epsilon:g}")

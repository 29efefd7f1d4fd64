"""Sizes past which input is refused before it costs time or memory."""

from pathlib import Path

from phalanx.core.errors import InputError

PARTIES = 10_000_000
FEATURES = 100_000_000
WEIGHTS = 2_000_000_000
CLASSES = 100_000
BATCH_SIZE = 10_000_000
ROUND_BYTES = 64 * 2**30
"""The most that one round's stacked vectors may take."""
FILE_BYTES = 64 * 2**30
"""Of one data file, as it lies on disk."""
EXPERIMENT_BYTES = 16 * 2**20


def check_file(path: Path, limit: int = FILE_BYTES) -> None:
    """Refuse a file that is too large. A missing one is left for its reader to report."""
    if path.is_file() and (size := path.stat().st_size) > limit:
        raise InputError(f"{path} has {size:,} bytes, above the limit of {limit:,}")

"""Sizes past which input is refused before it costs time or memory."""

PARTIES = 10_000_000
FEATURES = 100_000_000
CLASSES = 100_000
BATCH_SIZE = 10_000_000
ROUND_BYTES = 64 * 2**30
"""The most that one round's stacked vectors may take."""

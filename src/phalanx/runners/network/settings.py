"""The `[network]` table."""

from pydantic import NonNegativeFloat, PositiveFloat

from phalanx.core.settings import Settings


class NetworkSettings(Settings):
    """How `phalanx serve` treats time. A simulation has no use for it."""

    section = "network"

    deadline: PositiveFloat = 60.0
    """Seconds after which a round closes without those who have not replied. A party that misses
    it is not waited for again until it has answered in time."""
    wait: NonNegativeFloat = 300.0
    """Seconds to wait for the remaining parties before starting, once enough have joined."""
    parties: tuple[str, ...] | None = None
    """Who takes part, in order. Default: every party that was provisioned and not revoked."""

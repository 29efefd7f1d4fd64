"""The `[network]` table."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from phalanx.core.settings import Settings


class NetworkSettings(Settings):
    """Whom `phalanx serve` waits for, and how long. A simulation has no use for it."""

    section = "network"

    deadline: PositiveFloat = 60.0
    """Seconds after which a round closes without those who have not replied. A party that misses
    it is not waited for again until it has answered in time."""
    grace: NonNegativeFloat = 5.0
    """Seconds for which rounds wait for a party whose connection broke."""
    wait: NonNegativeFloat = 300.0
    """Seconds to wait for the remaining parties before starting, once enough have joined."""
    least: PositiveInt | None = None
    """The run waits while fewer parties are connected. Default: as many as the rule needs."""
    parties: tuple[str, ...] | None = None
    """Who takes part, in order. Default: every party that was provisioned and not revoked."""

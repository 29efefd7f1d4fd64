"""The `[privacy]` table."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings

USUAL_DELTA = 1e-5
LEAST_NOISE = 0.2
MOST_NOISE = 1e9
LEAST_CLIP = 1e-6
SMALLEST_SUM = 3
"""No sum of fewer parties is ever unmasked."""

_NOISE_KEYS = ("unit", "delta", "clip", "noise_multiplier", "noise_at", "rows", "public_test")
_MASK_KEYS = ("bucket_size", "limit")


class Privacy(Settings):
    """Differential privacy, secure aggregation, or both."""

    section = "privacy"

    unit: Literal["record", "party"] = "record"
    """What is hidden: any one row, or all the rows of any one party."""
    epsilon: float | None = Field(None, gt=0, le=100)
    """The run's budget. Giving it turns differential privacy on."""
    delta: float = Field(USUAL_DELTA, ge=1e-10, lt=1)
    """It must be below 1 / rows at every party, or below 1 / parties if the unit is a party."""
    clip: float | None = Field(None, ge=LEAST_CLIP, le=1e6)
    """The largest norm of one row's gradient, or of one party's update. Default: 1; for the update
    of a party's local steps, 0.5 or less as the noise grows."""
    noise_multiplier: float | None = Field(None, ge=LEAST_NOISE, le=MOST_NOISE)
    """The noise's deviation over the sensitivity. Default: the least with which the budget lasts
    for all the rounds. With less, the run stops early."""
    noise_at: Literal["party", "coordinator"] | None = None
    """Who adds the noise. Default: the coordinator if the unit is a party and the rule is the
    mean, and otherwise each party."""
    rows: PositiveInt | None = None
    """A public figure for a typical party's rows. Each row joins a batch with probability
    `method.batch_size / rows`. Default: from noisy counts, which are charged to the budget."""
    public_test: bool = False
    """Declares the parties' own test rows public, so that exact test metrics may leave them."""
    secure_aggregation: bool = False
    """Whether parties mask their vectors, so that the coordinator sees only buckets' sums."""
    bucket_size: int | None = Field(None, ge=SMALLEST_SUM, le=64)
    """The fewest parties in a masked bucket. Default: as many, up to 32, as leave the rule enough
    buckets."""
    limit: float | None = Field(None, ge=1e-6, le=1e12)
    """Masked coordinates are clipped to this size; a smaller limit gives a finer resolution.
    Default: 64 for float32 and 2^20 for float64, or more if the noise needs it. It is at most
    `clip` if the coordinator adds the noise."""

    @classmethod
    def optional(cls, spec: Any) -> Self | None:
        """The settings that `spec` gives, or `None` if it only turns secure aggregation off."""
        if spec is None or spec == {"secure_aggregation": False}:
            return None
        privacy = cls.make(spec)
        for needed, on, keys in (
            ("privacy.epsilon", privacy.noisy, _NOISE_KEYS),
            ("privacy.secure_aggregation = true", privacy.secure_aggregation, _MASK_KEYS),
        ):
            for key in keys:
                if key in privacy.model_fields_set and not on:
                    raise InputError(f"privacy.{key} needs {needed}")
        if not (privacy.noisy or privacy.secure_aggregation):
            raise InputError("[privacy] needs privacy.epsilon or privacy.secure_aggregation = true")
        return privacy

    @property
    def noisy(self) -> bool:
        """Whether differential privacy is on."""
        return self.epsilon is not None

    def table(self) -> dict[str, Any]:
        return {k: v for k, v in super().table().items() if self.noisy or k not in _NOISE_KEYS}

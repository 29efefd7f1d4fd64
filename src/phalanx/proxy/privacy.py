"""The privacy settings of a release, and what they mean in plain words."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from phalanx.core.errors import InputError, suggestion
from phalanx.core.settings import Settings
from phalanx.proxy.catalogue import CLASSES, OPERATORS

Epsilon = Annotated[float, Field(ge=1e-3, le=1e3)]
LogNoise = Annotated[float, Field(ge=1e-3, le=2)]

UNITS = 2**44
"""Noise is added to integers: shares and logarithms in units of `1 / UNITS`."""
WIDTH_NOISE = 0.03
"""The scale of the noise on the logarithm of the element size, which picks the proxy's dtype."""


class Privacy(Settings):
    """How much a release hides."""

    mode: Literal["private", "coarse", "exact"] = "private"
    """`coarse` rounds shapes to the grid and `exact` keeps them. Neither guarantees anything."""
    epsilon: Epsilon = 1.0
    """The privacy loss between workloads of equal size that differ in a share `rho` of work."""
    rho: Annotated[float, Field(ge=1e-4, le=1)] = 0.01
    """The share of work that `epsilon` covers. Only `epsilon / rho` sets the noise."""
    class_epsilon: dict[str, Epsilon] = Field(default_factory=dict)
    """Replaces `epsilon` for the work in the named operator classes."""
    size_noise: LogNoise = 0.02
    """The scale of the noise on the logarithm of the total cost."""
    side_noise: LogNoise = 0.1
    """The same for peak memory and for the bytes sent, received and reduced."""
    duration: Annotated[float, Field(ge=1e-4, le=1e4)] | None = None
    """Withhold the total, memory and messages: the proxy's step takes these public seconds."""
    soft: bool = False
    """Split each call's cost among the cells around it, so that no grid boundary is a cliff."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        for kind in self.class_epsilon.keys() - CLASSES.keys():
            raise InputError(f"unknown operator class {kind!r:.40}: {suggestion(kind, CLASSES)}")
        for key in sorted(self.model_fields_set & self._unused):
            if getattr(self, key) is not None:
                reason = "with a duration" if self.mode == "private" else f"in {self.mode} mode"
                raise InputError(f"{key} has no effect {reason}")
        return self

    @property
    def _unused(self) -> set[str]:
        if self.mode == "private":
            return set() if self.duration is None else {"size_noise", "side_noise"}
        return {*type(self).model_fields} - {"mode", "soft" if self.mode == "coarse" else ""}

    def table(self) -> dict[str, object]:
        return {key: value for key, value in super().table().items() if key not in self._unused}

    def rate(self, kind: str) -> float:
        """The loss for each unit of total variation within an operator class."""
        return self.class_epsilon.get(kind, self.epsilon) / self.rho

    def share_noise(self, kind: str) -> float:
        """The Laplace scale for a class's share and for each of its cells.

        Moving a share TV of the work moves either vector by at most 2 TV in L1, so each of the
        two stages spends half of the rate.
        """
        return 4 / self.rate(kind)

    def statement(self) -> str:
        """The guarantee, what it hides and what it does not."""
        if self.mode == "exact":
            return "Exact mode: no privacy guarantee. Every operator shape is released as it is."
        if self.mode == "coarse":
            return (
                "Coarse mode: no privacy guarantee. Shapes are rounded to a public grid, but the "
                "true ones can be worked out from the released costs."
            )
        own = "".join(f", {value:g} for {kind}" for kind, value in self.class_epsilon.items())
        rate = max(map(self.rate, CLASSES))
        cells = sum(len(operator.cells) for operator in OPERATORS.values())
        rounding = (cells * rate / 2 + 5 / min(self.size_noise, self.side_noise) + 34) / UNITS
        if self.duration is None:
            size = f", size noise {self.size_noise:g}, side noise {self.side_noise:g}"
            terms = (
                f" + |change in ln total cost| / {self.size_noise:g} + |change in ln (1 + bytes)| "
                f"/ {self.side_noise:g} for memory and each kind of message"
            )
            shown = (
                f"the step's total cost (to about {math.expm1(self.size_noise):.0%}), its memory "
                f"and message sizes (to about {math.expm1(self.side_noise):.0%}), "
            )
        else:
            size, terms, shown = ", total, memory and messages withheld", "", ""
        return (
            f"Private mode: epsilon {self.epsilon:g}{own}, rho {self.rho:g}{size}.\n"
            "Guarantee: for any two workloads, no release is more than exp(L) times as likely "
            f"under one as under the other, where L is at most {rate:g} x (share of the work that "
            f"lies in different cells){terms} + |change in ln bytes per number| / {WIDTH_NOISE:g} "
            f"+ {rounding:.0e} for rounding. Cost is modelled, or measured where PyTorch does not "
            "see the work. Further releases add their losses.\n"
            "It hides: tensor values, names, operator order and wiring, which are never released; "
            f"and changes of shape or operator that move up to about {min(1 / rate, 1):.1%} of the "
            "work at equal size (L = 1).\n"
            f"It does not hide: {shown}the floating-point type, or larger changes. The model's "
            "family and a whole added layer usually show. It is not record-level privacy for the "
            "training data."
        )

"""The `[objective]` table."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat
from torch import Tensor

from phalanx.core.code import load_reference
from phalanx.core.facts import Facts
from phalanx.core.parts import Part
from phalanx.data.schema import Schema, Task
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Array, Indices
from phalanx.models.flat import FlatModel
from phalanx.objectives.oracle import Oracle


@dataclass(frozen=True)
class Space:
    """Where the points live. It needs no data, so the coordinator has it too.

    A point is the model's weights, then any variables of the objective's own.
    """

    start: Tensor
    ascending: slice | None = None
    """The block that a saddle objective maximises. Oracles negate its gradient, so that
    subtracting a gradient is always the right step."""
    project: Callable[[Tensor], None] | None = None
    """Moves `[..., d]` points back into the feasible set, in place."""


class Objective(Part):
    """What is minimised. An objective holds settings; its oracle holds the data."""

    section = "objective"
    package = "phalanx.objectives"
    task: ClassVar[Task] = "classes"
    default_method: ClassVar[str] = "br-sgdm"
    """For a run that names no method, unless Byz-VR-MARINA suits it."""

    l2: NonNegativeFloat = 0.0
    """Adds `(l2 / 2) |x|^2` over the weights, biases aside."""
    nonconvex: NonNegativeFloat = 0.0
    """Adds `nonconvex * sum x^2 / (1 + x^2)` over the weights, biases aside."""

    @abstractmethod
    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        """Bind the objective to rows. This is cheap, and is repeated after `resolve`."""

    def outputs(self, schema: Schema) -> int:
        """How many outputs a model is built with. Two classes, or a number, take one."""
        return schema.class_count if schema.class_count > 2 else 1

    def space(self, model: FlatModel, schema: Schema) -> Space:
        return Space(model.start)

    def measure(self, oracle: Oracle, parties: Indices) -> dict[str, Array]:
        """What each party must tell at set-up for `resolve` to work."""
        return {}

    def resolve(self, facts: Facts) -> Self:
        """These settings, with those that depend on everyone's data filled in."""
        return self

    @classmethod
    def make(cls, spec: Any) -> "Objective":
        return _from_loss(spec, None, {}) if callable(spec) else super().make(spec)

    @classmethod
    def from_code(cls, reference: str, options: dict[str, Any]) -> "Objective":
        found = load_reference(reference)
        if isinstance(found, type):
            return super().from_code(reference, options)
        return _from_loss(found, reference, options)


def _from_loss(function: Any, reference: str | None, options: dict[str, Any]) -> Objective:
    from phalanx.objectives.losses import CustomLoss  # a member of this very family

    return CustomLoss(function=function, reference=reference, **options)

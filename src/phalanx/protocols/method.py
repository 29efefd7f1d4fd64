"""The `[method]` table: a named recipe for a protocol."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat

from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Part
from phalanx.kernels.jit import Array, Indices
from phalanx.objectives.base import Space
from phalanx.objectives.oracle import Oracle
from phalanx.protocols.base import Protocol
from phalanx.protocols.schedules import Constant, Schedule
from phalanx.theory.constants import Constants, measure_constants
from phalanx.theory.theorems import Setting

if TYPE_CHECKING:
    from phalanx.protocols.plan import Plan

BatchSize = Annotated[int, Field(gt=0, le=limits.BATCH_SIZE)]


class Method(Part):
    """A published method: its settings, and how shared parts combine to make it."""

    section = "method"
    package = "phalanx.methods"
    robust: ClassVar[bool] = False
    """Whether it defaults to tolerating a fifth of the parties."""
    asynchronous: ClassVar[bool] = False
    """Whether its exchanges have a quorum, so that a simulation needs a clock."""
    analysed: ClassVar[bool] = False
    """Whether it has a `theory_lr`."""
    default_objective: ClassVar[str] = "cross-entropy"

    lr: PositiveFloat | Literal["auto", "theory"] = "auto"
    """The step size. `auto` derives a safe one from the data's smoothness. `theory` is the
    largest that the method's theorem covers, which is often far smaller."""
    batch_size: BatchSize = 32
    """Rows in each party's batch, drawn with replacement."""
    schedule: Annotated[Schedule, BeforeValidator(Schedule.make)] = Constant()
    """How the step size changes over the run: `constant`, `step`, `cosine` or `inverse-sqrt`."""

    @abstractmethod
    def protocol(self, plan: "Plan", space: Space) -> Protocol:
        """The protocol. Both halves build it, from resolved settings and without data."""

    def aggregator(self, given: Any) -> Any:
        """The `[aggregator]` table, which may be `None`, with this method's own defaults."""
        return given

    def check(self, plan: "Plan") -> None:
        """Refuse, with the reason, a plan that traits alone do not rule out."""

    def cohort_size(self, parties: int) -> int:
        """How many of the parties a round hears from."""
        return parties

    def inputs(self, plan: "Plan") -> int:
        """How many vectors the aggregator gets in a round when nobody is absent."""
        return self.cohort_size(plan.parties.count)

    def tolerated(self, plan: "Plan") -> int:
        """How many attackers the run withstands."""
        return plan.parties.byzantine if plan.aggregator.robust else 0

    def guarantee(self, plan: "Plan") -> str:
        """In a plain sentence: what the run tolerates."""
        rule, count = plan.aggregator, self.inputs(plan)
        absent = count - rule.least_inputs(plan.parties.byzantine)
        scope = (
            "" if count == plan.parties.count else f" in each round, out of {plan.parties.count}"
        )
        return (
            f"{self.label} with {rule.describe()} tolerates {self.tolerated(plan)} Byzantine of "
            f"{count} parties{scope}; {absent} may be absent."
        )

    def measure(self, oracle: Oracle, space: Space, parties: Indices) -> dict[str, Array]:
        """What each party must tell at set-up for `resolve` to work."""
        if self.lr == "theory":
            return measure_constants(oracle, space.start, parties)
        return {"smoothness": oracle.smoothness(space.start, parties)} if self.lr == "auto" else {}

    def resolve(self, plan: "Plan", facts: Facts) -> Self:
        """These settings, with those that depend on everyone's data filled in."""
        if self.lr == "theory":
            return self.replace(lr=self.theory_lr(plan, facts))
        if self.lr != "auto":
            return self
        if not facts.high("smoothness") > 0:
            raise InputError('every feature is zero, so method.lr = "auto" has nothing to go by')
        return self.replace(lr=self.automatic_lr(plan, facts))

    def automatic_lr(self, plan: "Plan", facts: Facts) -> float:
        """`1 / (2 L (1 + omega))`, for mean per-row smoothness L and compressor variance omega."""
        return 1 / (2 * facts.high("smoothness") * (1 + plan.compressor.variance(facts.size)))

    def theory_lr(self, plan: "Plan", facts: Facts) -> float:
        """The step size of the method's theorem; refuses a plan that the theorem does not cover."""
        raise InputError(f"{self.label} has no theorem to take a step size from")

    def setting(self, plan: "Plan", facts: Facts, importance: bool = False) -> Setting:
        """What the theorems depend on, from facts that `measure_constants` gave."""
        constants, omega = Constants.of(facts, importance), plan.compressor.variance(facts.size)
        return Setting.of(constants, plan.aggregator, self.inputs(plan), facts.byzantine, omega)

    @property
    def step_size(self) -> float:
        """`lr`, once resolved."""
        assert isinstance(self.lr, float)
        return self.lr

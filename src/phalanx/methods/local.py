"""The settings that methods with local steps share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from phalanx.core.errors import InputError
from phalanx.estimators.base import Estimator
from phalanx.estimators.minibatch import Minibatch
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.local.corrections import Correction
from phalanx.protocols.local.descent import Descent
from phalanx.protocols.local.rounds import Local
from phalanx.protocols.local.servers import Server
from phalanx.protocols.local.workload import Workload
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan

MOST_STEPS = 1_000_000
Steps = Annotated[int, Field(gt=0, le=MOST_STEPS)]


class LocalMethod(Method):
    """A method in which parties take several steps between exchanges.

    A recipe overrides `estimator`, `corrections` or `descent`, and sets the class variables.
    """

    default_server: ClassVar[str] = "sgd"
    averages_estimate: ClassVar[bool] = False
    """Whether an exchange also averages the estimator's state."""

    local_steps: Steps = 10
    """Steps that a party takes between exchanges."""
    cohort: PositiveInt | None = None
    """How many parties are drawn for each round. Default: all."""
    server: Server = Field(default_factory=dict, validate_default=True)
    """The coordinator's optimiser: `sgd`, `momentum`, `nesterov`, `fedgm`, `multistage`,
    `adagrad`, `adam`, `amsgrad` or `yogi`. A table without a name adjusts the method's own."""

    @field_validator("server", mode="before")
    @classmethod
    def _server(cls, spec: Any) -> Server:
        return Server.make(
            {"name": cls.default_server, **spec} if isinstance(spec, Mapping) else spec
        )

    def estimator(self) -> Estimator:
        return Minibatch(self.batch_size)

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        return ()

    def workload(self) -> Workload:
        return Workload(self.local_steps)

    def descent(self, plan: Plan, space: Space) -> Descent:
        corrections = self.corrections(plan, space)
        return Descent(self.estimator(), self.workload(), self.step_size, space, None, corrections)

    def shared(self, plan: Plan, space: Space) -> dict[str, Any]:
        """The arguments of `Local` and of its subclasses."""
        return {
            "descent": self.descent(plan, space),
            "rounds": plan.rounds,
            "compressor": plan.compressor,
            "server": self.server,
            "cohort": self.cohort,
            "average_estimate": self.averages_estimate,
        }

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Local(**self.shared(plan, space))

    def cohort_size(self, parties: int) -> int:
        return self.cohort or parties

    def check(self, plan: Plan) -> None:
        if self.cohort is not None and self.cohort > plan.parties.count:
            raise InputError(
                f"method.cohort = {self.cohort} is more than the {plan.parties.count} parties"
            )
        cohort, byzantine = self.inputs(plan), plan.parties.byzantine
        least = plan.aggregator.least_inputs(byzantine)
        if cohort < min(least, plan.parties.count):
            raise InputError(
                f"{plan.aggregator.label} needs {least} updates in a round to tolerate {byzantine} "
                f"Byzantine, but the cohort is {cohort}; raise method.cohort, or lower "
                "parties.byzantine, which counts the bad parties within one cohort"
            )


class LocalSgdMethod(LocalMethod):
    """A method whose local steps are plain SGD, so that parties may take different numbers."""

    fewest_steps: Steps | None = None
    """Lets each party pick, in every round, any number of steps from this to `local_steps`."""
    local_epochs: PositiveFloat | None = None
    """In place of `local_steps`: each party takes `local_epochs * rows / batch_size` steps."""

    def workload(self) -> Workload:
        if self.local_epochs is None:
            return Workload(self.local_steps, self.fewest_steps)
        return Workload(MOST_STEPS, steps_per_row=self.local_epochs / self.batch_size)

    def table(self) -> dict[str, Any]:
        table = super().table()
        if self.local_epochs is not None:
            del table["local_steps"]
        return table

    def check(self, plan: Plan) -> None:
        super().check(plan)
        for key in ("local_steps", "fewest_steps"):
            if self.local_epochs is not None and key in self.model_fields_set:
                raise InputError(f"give either method.local_epochs or method.{key}, not both")
        if self.fewest_steps is not None and self.fewest_steps > self.local_steps:
            raise InputError(
                f"method.fewest_steps = {self.fewest_steps} is more than "
                f"method.local_steps = {self.local_steps}"
            )

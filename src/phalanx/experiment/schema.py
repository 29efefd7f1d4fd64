"""The whole experiment file."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt

from phalanx.aggregators.base import a_fifth
from phalanx.attacks.base import Attack
from phalanx.core.errors import InputError
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.rules import has_secret_cohorts
from phalanx.protocols.private.statement import private_guarantee
from phalanx.runners.clock import Clock
from phalanx.runners.network.settings import NetworkSettings


class Experiment(Plan):
    """A plan, and what only the person running it knows: the seed and who attacks."""

    seed: NonNegativeInt = 0
    """Every draw of a simulation follows from it."""
    eval_every: PositiveInt | None = None
    """Rounds between evaluations. Default: 100 evaluations for linear models, 20 for networks."""
    eval_parties: PositiveInt | None = None
    """`loss` and `grad_norm` cover a fixed sample of this many honest parties. Default: all of
    them, unless they outnumber both 1000 and a round's cohort."""
    checkpoint_seconds: NonNegativeFloat = 60.0
    """Time between checkpoints. One is also written when a run ends or is interrupted."""
    output: Literal["last", "drawn"] = "last"
    """Which model the run returns. `drawn` is one of all the iterates, chosen uniformly, which
    is what the non-convex theorems bound."""
    alone: bool | None = None
    """Whether each party also trains on its own rows, for comparison. Default: in runs that write
    a report, on tables with test rows and 2 to 20 parties."""
    attack: Attack | None = None
    network: Annotated[NetworkSettings, BeforeValidator(NetworkSettings.make)] | None = None
    clock: Clock | None = None

    @classmethod
    def _unknown(cls, key: str) -> str:
        if key == "sweep":
            return "this experiment has a [sweep] table: run it with `phalanx sweep`"
        return super()._unknown(key)

    @classmethod
    def with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = without_null_attack(given)
        values = super().with_defaults(given)
        if "clock" in given or values["method"].asynchronous:
            values["clock"] = Clock.make(given.get("clock", {}))
        if "attack" not in given:
            return values
        attack, parties = Attack.make(given["attack"]), values["parties"]
        attackers = attack.count
        if attackers is None:
            # A method that tolerates nobody by default is still attacked when asked.
            stated = "byzantine" in parties.model_fields_set
            attackers = parties.byzantine if stated else a_fifth(parties.count)
            if not attackers and parties.count < 3:
                raise InputError(
                    f"{parties.count} parties have no attacker by default; say how many make the "
                    f"{attack.label} attack in attack.count"
                )
        if attackers >= parties.count > parties.byzantine:
            raise InputError(
                f"attack.count = {attackers} leaves no honest party of {parties.count}"
            )
        return values | {"attack": attack.resolve(parties.count, attackers)}

    def checked(self) -> Self:
        plan = super().checked()
        if plan.clock is None:
            return plan
        if has_secret_cohorts(plan):
            raise InputError("[clock] would report the cohorts, which [privacy] keeps secret here")
        return plan.replace(clock=plan.clock.resolve(plan, plan.attackers))

    @property
    def attackers(self) -> int:
        return 0 if self.attack is None else self.attack.count or 0

    @property
    def tolerated(self) -> int:
        return self.method.tolerated(self)

    def guarantee(self) -> str:
        """In plain words: what the run tolerates, and whether the attack stays within that."""
        text = self.method.guarantee(self) if self.privacy is None else private_guarantee(self)
        if self.attack is None:
            return text
        if not self.attackers:
            return f"{text} Nobody attacks, because attack.count is 0."
        outside = ", which is outside the guarantee" if self.attackers > self.tolerated else ""
        return f"{text} Attack: {self.attack.label} by {self.attackers}{outside}."


def without_null_attack(table: dict[str, Any]) -> dict[str, Any]:
    """The attack `none` is the same as no `[attack]` table."""
    attack = table.get("attack")
    if (attack.get("name") if isinstance(attack, Mapping) else attack) != "none":
        return table
    return {key: value for key, value in table.items() if key != "attack"}

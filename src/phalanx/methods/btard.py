"""BTARD-SGD."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import PositiveInt

from phalanx.aggregators.base import Aggregator
from phalanx.aggregators.clipping import CenteredClipping
from phalanx.compressors.base import DENSE
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.kernels.jit import Array, Indices
from phalanx.objectives.base import Space
from phalanx.objectives.oracle import Oracle
from phalanx.protocols.base import Protocol
from phalanx.protocols.butterfly.board import Butterfly
from phalanx.protocols.butterfly.peer import Peer
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan
from phalanx.theory.constants import signatures

_TO_CONVERGENCE = {"bucket_size": 1, "iterations": 500, "tolerance": 1e-6}
# Every peer hashes and reports on a part for every other.
_MOST_PEERS = 1000


class BtardSgd(Method):
    """Peers who share the data aggregate in turn and ban cheats (Gorbunov et al., 2022).

    Each peer commits to a gradient on a public batch, and aggregates one part of all the
    gradients by centered clipping. Randomly drawn validators recompute others' work, so every
    peer needs the same rows, hardware and software.
    """

    name = "btard-sgd"
    robust = True

    validators: PositiveInt = 1
    """How many peers check another's last gradient in each round, in place of computing one."""

    def offers(self) -> frozenset[Trait]:
        return frozenset({Trait.AUDITS})

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.PER_EXAMPLE_GRADIENTS})

    def aggregator(self, given: Any) -> Any:
        named = {"name": CenteredClipping.name, **given} if isinstance(given, Mapping) else given
        rule = Aggregator.make(named or CenteredClipping.name)
        if not isinstance(rule, CenteredClipping):
            return rule
        unset = _TO_CONVERGENCE.keys() - rule.model_fields_set
        return rule.replace(**{key: _TO_CONVERGENCE[key] for key in unset})

    def check(self, plan: Plan) -> None:
        rule, data = plan.aggregator, plan.data
        if type(rule) is not CenteredClipping or rule.steps():
            raise InputError(
                f"{self.label} can verify only centered-clipping, with no bucketing and no "
                "aggregator.pre"
            )
        if plan.compressor is not DENSE:
            raise InputError(f"{self.label} sends whole gradients; remove the [compressor] table")
        if getattr(plan, "clock", None) is not None:
            raise InputError(f"{self.label} does not run on a simulated clock; remove [clock]")
        if isinstance(data.train, str) and data.split != "replicate":
            raise InputError(
                f'{self.label} peers redo each other\'s work: set data.split = "replicate"'
            )
        if not 2 * self.validators <= plan.parties.count <= _MOST_PEERS:
            raise InputError(
                f"{self.label} with method.validators = {self.validators} needs from "
                f"{2 * self.validators} to {_MOST_PEERS} parties, not {plan.parties.count}"
            )

    def guarantee(self, plan: Plan) -> str:
        return (
            f"{self.label} with {self.validators} validator(s) tolerates {self.tolerated(plan)} "
            f"Byzantine of {plan.parties.count} peers, and bans those that it catches."
        )

    def measure(self, oracle: Oracle, space: Space, parties: Indices) -> dict[str, Array]:
        if oracle.model.start_buffers is not None:
            raise InputError(
                f"{self.label} cannot verify buffers such as batch-norm statistics; use group or "
                "layer normalisation"
            )
        return super().measure(oracle, space, parties) | {
            "signature": signatures(oracle.shares, parties)
        }

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        if len(np.unique(facts.measured["signature"])) > 1:
            raise InputError(
                f"{self.label} peers redo each other's work, so all need the same rows in the "
                "same order; these parties hold different ones"
            )
        return super().resolve(plan, facts)

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        assert isinstance(plan.aggregator, CenteredClipping)
        peer = Peer(plan.aggregator, self.batch_size, plan.parties.count, len(space.start))
        return Butterfly(peer, self.validators, self.step_size)

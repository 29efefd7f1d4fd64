"""The settings that every serverless method shares."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat

from phalanx.compressors.base import DENSE
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.estimators.base import Estimator
from phalanx.objectives.base import Space
from phalanx.protocols.gossip.graph import Graph
from phalanx.protocols.gossip.mixing import Clipped, Mixing, Nearest, Weighted
from phalanx.protocols.gossip.rounds import Gossip
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan

MixingName = Literal["weighted", "clipped", "nearest"]


class ServerlessMethod(Method):
    """A method in which models travel between neighbours only. A round is one step."""

    tracks: ClassVar[bool] = False

    tracking: bool | None = None
    """Whether to step along a tracker of the parties' mean gradient, at twice the traffic.
    Default: on for SLATE and SLATE-M under `weighted` mixing, and otherwise off."""
    mixing: MixingName | None = None
    """How neighbours' models are combined: by the topology's weights, by ClippedGossip, or by
    nearest-neighbour averaging. Default: `clipped` if any party may be Byzantine."""
    bad_neighbours: NonNegativeInt | None = None
    """How many of any one party's neighbours may be Byzantine. Default: `parties.byzantine`."""
    radius: PositiveFloat | None = None
    """A fixed radius for `clipped`. Default: the distance to the farthest neighbour, once the
    `bad_neighbours` farthest are set aside."""

    def offers(self) -> frozenset[Trait]:
        return frozenset({Trait.NEIGHBOURS})

    def gossip(self, plan: Plan, space: Space, estimator: Estimator, **options: Any) -> Gossip:
        """The protocol on this run's graph. `options` are further fields of `Gossip`."""
        bad = self._bad_neighbours(plan)
        rules: dict[str, Mixing] = {
            "weighted": Weighted(),
            "clipped": Clipped(bad, self.radius),
            "nearest": Nearest(bad),
        }
        rule = rules[self.mixing_for(plan)]
        options["tracking"] = self.tracking
        return Gossip(estimator, _graph(plan), rule, space, self.step_size, **options)

    def mixing_for(self, plan: Plan) -> MixingName:
        defends = plan.aggregator.robust and plan.parties.byzantine > 0
        return self.mixing or ("clipped" if defends else "weighted")

    def _bad_neighbours(self, plan: Plan) -> int:
        if self.mixing_for(plan) == "weighted":
            return 0
        return plan.parties.byzantine if self.bad_neighbours is None else self.bad_neighbours

    def check(self, plan: Plan) -> None:
        if plan.compressor is not DENSE:
            raise InputError(f"{self.label} sends whole models; remove the [compressor] table")
        mixing, bad = self.mixing_for(plan), self._bad_neighbours(plan)
        if self.tracking and mixing != "weighted":
            raise InputError(
                f"method.tracking cannot work with {mixing} mixing: a tracker never forgets what "
                "an attacker adds to it"
            )
        if self.radius is not None and mixing != "clipped":
            raise InputError('method.radius needs method.mixing = "clipped"')
        if self.bad_neighbours and mixing == "weighted":
            raise InputError(
                "method.bad_neighbours needs parties.byzantine above 0, or method.mixing set to "
                "clipped or nearest"
            )
        graph = _graph(plan)
        graph.check()
        for links in graph.all_links():
            parties, degrees = np.unique(links.receivers, return_counts=True)
            if len(degrees) and degrees.min() < 2 * bad:
                raise InputError(
                    f"tolerating {bad} bad neighbours takes {2 * bad} neighbours, but party "
                    f"{parties[degrees.argmin()]} has {degrees.min()}; use a denser topology, or "
                    f"set method.bad_neighbours to {degrees.min() // 2}"
                )

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        mixing = self.mixing_for(plan)
        tracking = self.tracks and mixing == "weighted" if self.tracking is None else self.tracking
        return super().resolve(plan, facts).replace(mixing=mixing, tracking=tracking)

    def tolerated(self, plan: Plan) -> int:
        """How many of the last parties may attack, and leave none with too many bad neighbours."""
        bad, count = self._bad_neighbours(plan), plan.parties.count
        most = super().tolerated(plan)
        if bad >= most:
            return most
        rounds = _graph(plan).all_links()
        for first in range(count - 1, count - 1 - most, -1):
            for links in rounds:
                exposed = links.receivers[(links.senders >= first) & (links.receivers < first)]
                if np.bincount(exposed, minlength=1).max() > bad:
                    return count - 1 - first
        return most

    def guarantee(self, plan: Plan) -> str:
        assert plan.topology is not None
        most = super().tolerated(plan)
        bad = min(self._bad_neighbours(plan), most)
        return (
            f"{self.label} with {self.mixing_for(plan)} mixing on the {plan.topology.label} "
            f"topology tolerates {most if bad else 0} Byzantine of {plan.parties.count} parties"
            + (f", at most {bad} beside any one party." if 0 < bad < most else ".")
        )


def _graph(plan: Plan) -> Graph:
    assert plan.topology is not None
    return plan.topology.graph(plan.parties.count)

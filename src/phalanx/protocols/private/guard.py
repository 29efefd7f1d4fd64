"""What a private party lets out. Everything else stays in, whatever the coordinator asks."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from phalanx.core.errors import InputError, RunError
from phalanx.core.messages import Arrays, Request, Statement
from phalanx.core.random import Key
from phalanx.estimators.clipping import clipped
from phalanx.estimators.private import PrivateOracle
from phalanx.kernels.jit import Indices
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Oracle
from phalanx.privacy.budget import Budget
from phalanx.privacy.entropy import Entropy
from phalanx.privacy.ledger import Ledger
from phalanx.privacy.terms import Terms
from phalanx.protocols.plan import Plan
from phalanx.protocols.private import noise
from phalanx.protocols.private.masking import STAGES, Masker
from phalanx.protocols.private.rules import check_model, checked_private

if TYPE_CHECKING:
    from phalanx.protocols.site import Site

Answer = Callable[[Request, Indices], Arrays]
Survey = Callable[[Request, Indices], list[Statement]]

_FILLED_AT_START = ("rows", "noise_multiplier", "clip")
_LONGEST_NAME = 64


class Guard:
    """Stands between a private site and the coordinator."""

    def __init__(self, site: "Site", terms: Terms) -> None:
        assert site.plan.privacy is not None
        self.site, self.terms, self.privacy = site, terms, site.plan.privacy
        self.budget: Budget | None = None
        """Set once the run is known, if this site adds noise itself."""
        self._run: str | None = None
        self._masker: Masker | None = None
        self._started = False
        self._answered = math.inf if terms.resumed else -1.0
        """No later round has been answered."""
        self._entropy = Entropy()
        if self.privacy.secure_aggregation and terms.identity is None and not terms.simulated:
            raise InputError("secure aggregation needs an identity with which to sign its keys")
        if self.privacy.noisy and self.privacy.unit == "record":
            self._check_rows()

    def answer(self, request: Request, parties: Indices, honest: Answer) -> Arrays:
        """A reply in a round: paid for, then noised and masked as the plan says."""
        if not self._started:
            raise RunError("a private party answers no round before the run has started")
        if self._masker is not None and request.name in STAGES:
            return self._masker.answer(request, parties)
        site, privacy = self.site, self.privacy
        if self.budget is not None:
            self.budget.charge(site.memory.rows(parties), self._cost)
        if isinstance(site.oracle, PrivateOracle):
            site.oracle.paid = self._cost
        if "buffers" in request.arrays:
            raise RunError("a private party sends no buffers")
        if self._masker is not None and not self.terms.simulated:
            self._never_repeat(request.round)
        message = honest(request, parties)
        if privacy.noisy and privacy.unit == "party":
            assert privacy.clip is not None
            vectors = clipped(message["values"], privacy.clip)
            if self.budget is not None:
                vectors = self._entropy.noised(vectors, self._deviation)
            message = {"values": vectors}
        if self._masker is None:
            return message
        return self._masker.begin(request, parties, message["values"])

    def survey(self, request: Request, parties: Indices, honest: Survey) -> list[Statement]:
        """An answer in set-up or evaluation. A question that is not known here gets none."""
        noisy = self.privacy.noisy
        match request.name:
            case "summarise" if noisy:
                return [Statement(parties, settings={"train": [], "test": []})]
            case "summarise":
                return honest(request, parties)
            case "measure":
                return self._measure(request, parties, honest)
            case "start":
                self._start(request, parties, honest)
                return [Statement(parties)]
            case "evaluate" if noisy:
                # This counts the batch sizes that the settings give, not the rows that were drawn.
                samples = self.site.oracle.samples * len(parties) // len(self.site.hosted)
                return [Statement(parties, {"samples": torch.tensor(samples).double()})]
            case "evaluate":
                # A party's gradient is the very thing that masking hides.
                return [
                    replace(told, arrays={name: told.arrays[name] for name in ("loss", "samples")})
                    for told in honest(request, parties)
                ]
            case "test" if not noisy or self.privacy.public_test or self.terms.simulated:
                return honest(request, parties)
            case "budget" if self.budget is not None and self._started:
                spent = torch.tensor(self.budget.spent(), dtype=torch.float64)
                left = torch.from_numpy(self.budget.left()).double()
                return [Statement(self.site.hosted, {"epsilon": spent, "left": left})]
        return []

    def account(self) -> dict[str, float]:
        """What this site has spent by its own ledger, whatever the coordinator reports."""
        if self.budget is None:
            return {}
        return {"epsilon": self.budget.spent(), "epsilon_all_runs": self.budget.spent_in_all()}

    def snapshot(self) -> Arrays:
        return {} if self.budget is None else {"released": torch.tensor(self.budget.released())}

    def restore(self, snapshot: Arrays) -> None:
        if self.budget is not None:
            self.budget.check_covers(int(snapshot["released"]))

    def _never_repeat(self, round: int) -> None:
        """Draw new batches for a round that is asked again. If the others sent the same vectors
        twice, the two sums would differ by exactly that of a party who missed one of them."""
        if round <= self._answered:
            self.site.key = Key.from_system()
        self._answered = max(self._answered, round)

    def _check_rows(self) -> None:
        holdings, delta = self.site.holdings, self.privacy.delta
        if holdings.counts[self.site.hosted].max() * delta >= 1:
            raise InputError(
                f"privacy.delta = {delta:g} would allow publishing a row outright; it must be "
                "below 1 / rows at every party"
            )

    def _check_distinct(self, parties: Indices) -> None:
        holdings = self.site.holdings
        shared = len(set(holdings.starts[parties].tolist())) < len(parties)
        if len(holdings.train) > 1 and not shared:
            shared = len({source.fingerprint() for source in holdings.train}) < len(holdings.train)
        if shared:
            raise InputError(
                "several parties hold the same rows, and each would spend those rows' budget; "
                "record-level privacy needs every row to be at one party"
            )

    def _measure(self, request: Request, parties: Indices, honest: Survey) -> list[Statement]:
        site, privacy, terms = self.site, self.privacy, self.terms
        run = str(request.settings["run"])[:_LONGEST_NAME]
        if self._run not in (None, run):
            raise RunError("the coordinator named a second run, which would reset the budget")
        if privacy.noisy and privacy.unit == "record":
            self._check_distinct(parties)
        self._run, self._started = run, False
        measured = honest(request, parties)
        check_model(site.model)
        if not privacy.noisy:
            return measured
        if privacy.noise_at == "party" and self.budget is None:
            ledger = Ledger(terms.ledger, len(site.hosted), durable=not terms.simulated)
            self.budget = Budget(ledger, run, privacy, terms.max_epsilon)
        if self.budget is None or privacy.unit == "party" or privacy.rows is not None:
            return [Statement(parties)]
        rows = self.budget.count(site.holdings.counts[site.hosted], self._entropy)
        return [Statement(parties, {"rows": torch.from_numpy(rows[site.memory.rows(parties)])})]

    def _start(self, request: Request, parties: Indices, honest: Survey) -> None:
        site, self._started = self.site, False
        filled = request.settings.get("privacy", {})
        for key, value in filled.items():
            if key not in _FILLED_AT_START or getattr(self.privacy, key) not in (None, value):
                raise RunError(f"the coordinator tried to change the agreed privacy.{key}")
        honest(request, parties)
        privacy = self.privacy = self.privacy.replace(**filled)
        plan = site.plan = checked_private(site.plan.replace(privacy=privacy), privacy)
        if privacy.noisy:
            self._cost, self._deviation = noise.cost(plan), noise.deviation(plan)
        if self.budget is not None:
            self.budget.begin(noise.mechanism(plan), noise.planned_releases(plan))
        if privacy.noisy and privacy.unit == "record":
            site.oracle = private_oracle(site.oracle, plan)
        if privacy.secure_aggregation:
            self._masker = Masker(plan, str(self._run), self.terms)
        self._started = True


def private_oracle(oracle: Oracle, plan: Plan) -> PrivateOracle:
    """`oracle` behind the clipping and the noise of a plan that has started."""
    assert isinstance(oracle, NetworkOracle)
    assert plan.privacy is not None
    assert plan.privacy.clip is not None
    return PrivateOracle(oracle, noise.mechanism(plan), plan.privacy.clip, noise.divisor(plan))

"""The party half of a whole run, for the parties that one process hosts."""

from collections.abc import Callable

import numpy as np
import torch

from phalanx.core.errors import InputError
from phalanx.core.memory import Memory, nest, unnest
from phalanx.core.messages import Arrays, Request, Statement
from phalanx.core.peers import Peers
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.estimators.base import Step
from phalanx.kernels.jit import Indices
from phalanx.privacy.terms import Terms
from phalanx.protocols.evaluation.surveys import test_statements
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.floor import guard_for, note_exposure
from phalanx.protocols.setup import build_model


class Site:
    """Holds the data, and answers set-up, every round and evaluation.

    `holdings` has a span for each of the run's parties; only those of `hosted` are read.
    """

    spread = False
    """Whether Ray workers hold the parties' memory."""

    def __init__(
        self,
        plan: Plan,
        holdings: Holdings,
        hosted: Indices,
        key: Key,
        poison: Callable[[Shares, Schema], Shares] | None = None,
        score_bins: int | None = None,
        terms: Terms | None = None,
    ) -> None:
        self.plan, self.holdings, self.hosted, self.key = plan, holdings, hosted, key
        self.memory = Memory(hosted)
        self.peers: Peers | None = None
        """Set by a runner that can carry a serverless method."""
        self._poison = poison
        self._score_bins = score_bins
        self._unnoted = terms
        self.guard = guard_for(self, terms)
        """In a private run, it decides what leaves."""

    def answer(self, request: Request, parties: Indices) -> Arrays:
        """The stacked replies of `parties` in a round. Their state awaits `memory.commit`."""
        if self.guard is None:
            return self._answer(request, parties)
        return self.guard.answer(request, parties, self._answer)

    def _answer(self, request: Request, parties: Indices) -> Arrays:
        self.memory.open(parties)
        step = Step(self.oracle, self.memory, self.key, parties, request.round, peers=self.peers)
        buffers = request.arrays.get("buffers")
        if buffers is None:
            return self.protocol.answer(step, request)
        self.oracle.load_buffers(buffers, parties)
        message = self.protocol.answer(step, request)
        assert self.oracle.buffers is not None
        return {**message, "buffers": self.oracle.buffers}

    def survey(self, request: Request, parties: Indices) -> list[Statement]:
        """Answer a question of set-up or evaluation on behalf of `parties`."""
        if self._unnoted is not None:  # no round can be answered before a survey has been
            note_exposure(self.plan, self._unnoted)
            self._unnoted = None
        if self.guard is None:
            return self._survey(request, parties)
        return self.guard.survey(request, parties, self._survey)

    def _survey(self, request: Request, parties: Indices) -> list[Statement]:
        questions = {
            "summarise": self._summarise,
            "measure": self._measure,
            "start": self._start,
            "evaluate": self._evaluate,
            "test": self._test,
        }
        return questions[request.name](request, parties)

    def _summarise(self, request: Request, parties: Indices) -> list[Statement]:
        told = self.holdings.summaries(self.plan.data, self.plan.objective.task)
        summaries = {name: [summary.table() for summary in told[name]] for name in told}
        return [Statement(parties, settings=summaries)]

    def _measure(self, request: Request, parties: Indices) -> list[Statement]:
        plan, holdings = self.plan, self.holdings
        schema = self.schema = Schema.make(request.settings["schema"])
        holdings.check_labels(schema, plan.data)
        model = self.model = build_model(plan, schema, request.settings["seed"])
        encoding = schema, model.input_dtype, model.device
        shares = Shares.encode(holdings.train, *encoding, (holdings.starts, holdings.counts))
        self.shares = shares if self._poison is None else self._poison(shares, schema)
        self.test_shares = Shares.encode(holdings.test, *encoding) if holdings.test else None

        oracle = plan.objective.oracle(model, self.shares, schema)
        if plan.privacy is not None and plan.privacy.noisy:
            return [Statement(parties)]
        measured = {
            "rows": holdings.counts[parties],
            **plan.objective.measure(oracle, parties),
            **plan.method.measure(oracle, plan.objective.space(model, schema), parties),
        }
        arrays = {name: torch.tensor(np.asarray(v, np.float64)) for name, v in measured.items()}
        return [Statement(parties, arrays)]

    def _start(self, request: Request, parties: Indices) -> list[Statement]:
        plan = self.plan = self.plan.replace(
            method=self.plan.method.replace(**request.settings["method"]),
            objective=self.plan.objective.replace(**request.settings["objective"]),
        )
        self.oracle = plan.objective.oracle(self.model, self.shares, self.schema)
        self.protocol = plan.method.protocol(plan, plan.objective.space(self.model, self.schema))
        return [Statement(parties)]

    def _evaluate(self, request: Request, parties: Indices) -> list[Statement]:
        if "buffers" in request.arrays:
            self.oracle.load_buffers(request.arrays["buffers"], parties[:1])
        loss, gradient = self.oracle.evaluate(request.arrays["point"], parties)
        samples = self.oracle.samples * len(parties) // len(self.hosted)
        numbers = torch.tensor([loss, samples], dtype=torch.float64)
        return [
            Statement(parties, {"loss": numbers[0], "samples": numbers[1], "gradient": gradient})
        ]

    def _test(self, request: Request, parties: Indices) -> list[Statement]:
        if self.test_shares is None:
            return []
        oracle = self.plan.objective.oracle(self.model, self.test_shares, self.schema)
        if "buffers" in request.arrays:
            oracle.load_buffers(request.arrays["buffers"], parties[:1])
        return test_statements(
            oracle, request.arrays["point"], self.schema, parties, self._score_bins
        )

    def snapshot(self) -> Arrays:
        """All committed state, for a checkpoint."""
        counters = {"samples": torch.tensor(self.oracle.samples)}
        guard = {} if self.guard is None else self.guard.snapshot()
        counters |= {"spread": torch.tensor(True)} if self.spread else {}
        return nest(memory=self.memory.snapshot(), counters=counters, guard=guard)

    def restore(self, snapshot: Arrays) -> None:
        if ("counters/spread" in snapshot) != self.spread:
            raise InputError(f"resume this run as it began: with{'out' * self.spread} --ray")
        if self.guard is not None:
            self.guard.restore(unnest(snapshot, "guard"))
        self.memory.restore(unnest(snapshot, "memory"))
        self.oracle.samples = int(snapshot["counters/samples"])

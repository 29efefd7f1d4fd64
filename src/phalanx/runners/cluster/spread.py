"""A simulation's site, with the parties' work done on Ray workers."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.core.memory import Memory, nest, unnest
from phalanx.core.messages import Arrays, Request, Statement
from phalanx.core.peers import Inbox
from phalanx.kernels.jit import Indices
from phalanx.protocols.butterfly.board import Butterfly
from phalanx.protocols.evaluation.surveys import party_mean
from phalanx.protocols.site import Site
from phalanx.runners.cluster.connection import Cluster
from phalanx.runners.cluster.remote import Remote
from phalanx.runners.cluster.worker import Assignment, Done, Question, Worker, only

_Asked = Sequence[tuple[Remote, slice]]
"""Groups, each with the positions of its parties among those that are asked."""


class _Relay(Memory):
    """Holds no state: it passes acknowledgements on to the groups that answered last."""

    def __init__(self, hosted: Indices) -> None:
        super().__init__(hosted)
        self.answered: list[Remote] = []

    def open(self, parties: Indices) -> None:
        self.answered = []

    def commit(self, parties: Indices) -> None:
        while self.answered:
            self.answered.pop().acknowledged = parties


class SpreadSite(Site):
    """Takes the place of a simulation's site, so attacks, clocks and guards work as in process.

    Set-up and tests run here. Rounds and the training loss go to the workers, each of which gets
    only the rows of its own parties.
    """

    spread = True

    def __init__(self, site: Site, cluster: Cluster) -> None:
        terms = None if site.guard is None else site.guard.terms
        super().__init__(site.plan, site.holdings, site.hosted, site.key, site._poison, terms=terms)
        self.memory = self._relay = _Relay(self.hosted)
        self.peers, self._cluster = site.peers, cluster
        self._workers = cluster.hire(Worker, len(self.hosted), self.plan.device)
        self._firsts = np.array([part[0] for part in np.array_split(self.hosted, self._workers)])
        """The first party of each group."""

    def _measure(self, request: Request, parties: Indices) -> list[Statement]:
        self._seed = request.settings["seed"]
        return super()._measure(request, parties)

    @cached_property
    def _groups(self) -> list[Remote]:
        run, parts = uuid.uuid4().hex, np.split(self.hosted, self.memory.rows(self._firsts[1:]))
        return [
            Remote(self._cluster, index % self._workers, (run, index), partial(self._assign, part))
            for index, part in enumerate(parts)
        ]

    def _assign(self, parties: Indices) -> Assignment:
        rows, noisy = only(self.shares, parties), hasattr(self.oracle, "paid")
        return Assignment(self.plan, self.schema, self._seed, self.key, parties, rows, noisy)

    def _holding(self, parties: Indices) -> _Asked:
        starts = np.searchsorted(parties, self._firsts).tolist()
        spans = map(slice, starts, [*starts[1:], len(parties)])
        return [(g, s) for g, s in zip(self._groups, spans, strict=True) if s.start < s.stop]

    def _answer(self, request: Request, parties: Indices) -> Arrays:
        asked = self._holding(parties)
        for group, span in asked:
            paid = getattr(self.oracle, "paid", None)
            group.call("reply", _travelling(request, span), parties[span], paid)
        self._relay.answered = [group for group, _ in asked]
        messages = self._results(asked, request, parties)
        return {name: torch.cat([message[name] for message in messages]) for name in messages[0]}

    def _evaluate(self, request: Request, parties: Indices) -> list[Statement]:
        asked = self._holding(parties)
        for group, span in asked:
            group.call("assess", request, parties[span])
        statements = self._results(asked, request, parties)
        arrays = {name: party_mean(statements, name) for name in ("loss", "gradient")}
        samples = torch.tensor(self.oracle.samples * len(parties) // len(self.hosted))
        return [Statement(parties, arrays | {"samples": samples})]

    def _everyone(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        for group, given in zip(self._groups, arguments, strict=True):
            group.call(method, *given)
        return self._results(self._holding(self.hosted), Request(method, 0), self.hosted)

    def _results(self, asked: _Asked, request: Request, parties: Indices) -> list[Any]:
        """What the groups' calls return. They all reach each question on the way together."""
        while True:
            said = [group.listen() for group, _ in asked]
            for error in said:
                if isinstance(error, Exception):
                    raise error
            questions = [item for item in said if isinstance(item, Question)]
            if not questions:
                ends = [item for item in said if isinstance(item, Done)]
                self.oracle.samples += sum(end.samples for end in ends)
                return [end.value for end in ends]
            stacked = questions[0]._replace(vectors=torch.cat([q.vectors for q in questions]))
            answers = self._resolve(stacked, request, parties, [span for _, span in asked])
            for (group, _), answer in zip(asked, answers, strict=True):
                group.tell(answer)

    def _resolve(
        self, question: Question, request: Request, parties: Indices, spans: Sequence[slice]
    ) -> Iterator[Inbox | Tensor]:
        """Put the question to the simulation, as one site would, and share out its answer."""
        if question.topic == "swap":
            assert self.peers is not None
            name, round, links = question.about
            inbox = self.peers.swap(name, round, question.vectors, links)
            return (_part(inbox, span) for span in spans)
        assert isinstance(self.protocol, Butterfly)
        values = self.protocol.peer.conduct(question.about[0], question.vectors, parties, request)
        return (values[span] for span in spans)

    def snapshot(self) -> Arrays:
        memories = self._everyone("remembered", [()] * len(self._groups))
        groups = nest(**{f"group{index}": memory for index, memory in enumerate(memories)})
        return super().snapshot() | groups | {"firsts": torch.from_numpy(self._firsts)}

    def restore(self, snapshot: Arrays) -> None:
        """The groups stay as they were, however many workers there are now."""
        super().restore(snapshot)
        self._firsts = snapshot["firsts"].numpy(force=True)
        memories = [(unnest(snapshot, f"group{index}"),) for index in range(len(self._firsts))]
        self._everyone("recall", memories)


def _travelling(request: Request, span: slice) -> Request:
    """The fields that parties may read. In an asynchronous buffer, each has its own point."""
    sent = Request(request.name, request.round, request.arrays, request.settings)
    if "versions" not in request.settings:
        return sent
    point, versions = request.arrays["point"], request.settings["versions"][span]
    arrays = request.arrays | {"point": point if point.ndim == 1 else point[span]}
    return replace(sent, arrays=arrays, settings=request.settings | {"versions": versions})


def _part(inbox: Inbox, span: slice) -> Inbox:
    """What the parties at the positions `span` received, without the others' vectors."""
    own = (span.start <= inbox.targets) & (inbox.targets < span.stop)
    rows, sources = np.unique(inbox.sources[own], return_inverse=True)
    return Inbox(inbox.vectors[rows], sources, inbox.targets[own] - span.start, inbox.weights[own])

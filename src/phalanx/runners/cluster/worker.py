"""What runs on a Ray worker: the party half, for a share of the parties."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from phalanx.core.memory import Memory
from phalanx.core.messages import Arrays, Request, Statement
from phalanx.core.peers import Inbox, Links
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Array, Indices
from phalanx.privacy.terms import Terms
from phalanx.protocols.butterfly.board import Butterfly
from phalanx.protocols.plan import Plan
from phalanx.protocols.setup import build_model
from phalanx.protocols.site import Site
from phalanx.runners.cluster.parcels import pack, unpack


@dataclass(frozen=True)
class Assignment:
    """A share of the parties, as set-up left them."""

    plan: Plan
    schema: Schema
    seed: int
    """The starting model's."""
    key: Key
    hosted: Indices
    shares: Shares
    """The rows of `hosted` alone."""
    noisy: bool
    """Whether gradients are to be private, record by record."""


class Call(NamedTuple):
    """A method of `Group` to run."""

    method: str
    arguments: tuple[Any, ...]
    acknowledged: Indices | None
    """The parties that first commit the state behind their last answer."""
    keep: bool
    """Whether to send the parties' memory back, so that another worker could go on from it."""


class Question(NamedTuple):
    """What a call needs of the other workers' parties, or of the attackers, before it goes on."""

    topic: str
    vectors: Tensor
    about: tuple[Any, ...]


class Done(NamedTuple):
    """The end of a call."""

    value: Any
    samples: int
    """How many row gradients it took."""
    memory: bytes | None


class Group(Site):
    """Some parties of a run. Set-up, tests and the privacy guard stay with the coordinator."""

    def __init__(self, assignment: Assignment, memory: Memory | None) -> None:
        plan, shares = assignment.plan, assignment.shares
        spans = Holdings((), (), shares.starts, shares.counts)
        terms = Terms(simulated=True)
        super().__init__(plan, spans, assignment.hosted, assignment.key, terms=terms)
        self.memory, self.peers = memory or self.memory, self
        self.schema, self.shares = assignment.schema, shares
        self.model = build_model(plan, self.schema, assignment.seed)
        self._start(Request("start", 0, {}, {"method": {}, "objective": {}}), self.hosted)
        if isinstance(protocol := self.protocol, Butterfly):
            self.protocol = replace(protocol, peer=replace(protocol.peer, conduct=self._conduct))
        if assignment.noisy:
            from phalanx.protocols.private.guard import private_oracle  # needs the privacy extra

            self.oracle = private_oracle(self.oracle, plan)
        self._threads = ThreadPoolExecutor()
        self._told: SimpleQueue[Any] = SimpleQueue()
        self._said: SimpleQueue[Question | Done | Exception] = SimpleQueue()

    def hear(self, message: Any) -> Question | Done | Exception:
        """Take a call, or the answer to a question, and work until there is something to say."""
        if isinstance(message, Call):
            # A thread can wait in the middle of the party half, which knows nothing of workers.
            self._told = SimpleQueue()
            self._threads.submit(self._perform, message)
        else:
            self._told.put(message)
        return self._said.get()

    def _perform(self, call: Call) -> None:
        try:
            if call.acknowledged is not None:
                self.memory.commit(call.acknowledged)
            before = self.oracle.samples
            value = getattr(self, call.method)(*call.arguments)
            memory = pack(self.memory) if call.keep else None
            self._said.put(Done(value, self.oracle.samples - before, memory))
        except Exception as error:
            self._said.put(error)

    def reply(self, request: Request, parties: Indices, paid: int | None) -> Arrays:
        """`paid` is how many private gradients the coordinator's guard has charged for."""
        if paid is not None:
            self.oracle.paid = paid  # type: ignore[attr-defined]
        return self._answer(request, parties)

    def assess(self, request: Request, parties: Indices) -> Statement:
        return self._evaluate(request, parties)[0]

    def remembered(self) -> Arrays:
        return self.memory.snapshot()

    def recall(self, snapshot: Arrays) -> None:
        self.memory.restore(snapshot)

    def swap(self, name: str, round: int, vectors: Tensor, links: Links) -> Inbox:
        inbox: Inbox = self._ask(Question("swap", vectors, (name, round, links)))
        return inbox

    def _conduct(self, moment: str, values: Tensor, parties: Indices, request: Request) -> Tensor:
        said: Tensor = self._ask(Question("conduct", values, (moment,)))
        return said

    def _ask(self, question: Question) -> Any:
        told = self._told
        self._said.put(question)
        return told.get()


class Worker:
    """The actor. It holds the groups of one run at a time."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int], Group] = {}

    def adopt(self, name: tuple[str, int], assignment: bytes, memory: bytes | None) -> None:
        """`name` is the run's, and the group's number in it."""
        self._groups = {key: group for key, group in self._groups.items() if key[0] == name[0]}
        self._groups[name] = Group(unpack(assignment), unpack(memory) if memory else None)

    def hear(self, name: tuple[str, int], message: bytes) -> tuple[bytes, list[Array]]:
        bulk: list[Array] = []
        return pack(self._groups[name].hear(unpack(message)), bulk), bulk


def only(shares: Shares, parties: Indices) -> Shares:
    """The rows of `parties`, each stored once. Any other party's span is that of the first."""
    spans = [(shares.rows_of(party), holders) for party, holders in shares.distinct(parties)]
    starts = np.zeros_like(shares.starts)
    counts = np.full_like(shares.counts, len(spans[0][0]))
    counts[parties], start = shares.counts[parties], 0
    for rows, holders in spans:
        starts[parties[holders]] = start
        start += len(rows)
    rows = np.concatenate([rows for rows, _ in spans])
    features = shares.features[rows % shares.stored]
    return Shares(features, shares.labels[rows], starts, counts, shares.device)

"""The program form, from which every target is written. It follows from a release alone."""

import math
import random
from collections.abc import Container, Iterator
from dataclasses import dataclass

from phalanx.core.errors import InputError
from phalanx.proxy.catalogue import OPERATORS, effort, flops, lowered
from phalanx.proxy.operators import Calls, Shape
from phalanx.proxy.releases import DTYPES, Release

PASSES = 8
"""A step's repeated calls are spread over this many passes, so that classes interleave."""
MOST_PARTIES = 1024
_ALIGNMENT = 16


@dataclass(frozen=True)
class Node:
    """Consecutive calls of one operator. Each node depends on the one before it."""

    operator: str
    shape: Shape
    repeat: int
    seconds: float = 0.0
    """The released cost of all `repeat` calls. Lowered nodes have none."""

    def lowered(self, native: Container[str]) -> list["Node"]:
        parts = lowered(Calls(self.operator, self.shape, self.repeat), native)
        return [Node(operator, shape, round(times)) for operator, shape, times in parts]

    @property
    def inputs(self) -> list[Shape]:
        """The operands, which a target takes in turn from the program's arena."""
        return list(OPERATORS[self.operator].operands(*self.shape))

    @property
    def output(self) -> int:
        """The elements of one call's result."""
        return int(OPERATORS[self.operator].result(*self.shape))

    @property
    def flops(self) -> int:
        return int(self.repeat * flops(self.operator, self.shape))

    @property
    def elements(self) -> int:
        """Read and written by all `repeat` calls."""
        return int(self.repeat * OPERATORS[self.operator].elements(self.shape))


@dataclass(frozen=True)
class Loop:
    count: int
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Program:
    """One party's round: receive, run the loops, take part in a collective, send."""

    loops: tuple[Loop, ...]
    message_bytes: dict[str, int]
    """For those of `receive`, `collective` and `send` that the round has."""
    dtype: str
    arena_elements: int
    """The size of the one buffer through which operands rotate."""
    parties: int
    """How many parties run the round, for targets that describe them all."""
    notice: str
    """What the release guarantees, in this library's words and never the file's."""

    def unrolled(self) -> Iterator[Node]:
        """The nodes of one step, in order."""
        for loop in self.loops:
            yield from loop.nodes * loop.count

    def lowered(self, native: Container[str]) -> list[Loop]:
        """The loops in a target's `native` operators and the basic ones; never empty.

        PyTorch's own overhead has no counterpart elsewhere, and drops out.
        """
        loops = [
            Loop(loop.count, tuple(part for node in loop.nodes for part in node.lowered(native)))
            for loop in self.loops
        ]
        return [loop for loop in loops if loop.nodes] or [Loop(1, (Node("copy", (1,), 1),))]

    @property
    def width(self) -> int:
        return DTYPES[self.dtype]

    @property
    def peak_bytes(self) -> int:
        """The arena and the largest result."""
        results = (node.output for node in self.unrolled())
        return self.width * (self.arena_elements + max(results, default=0))


def synthesize(release: Release, parties: int = 2) -> Program:
    """The program that a release describes. The same release always gives the same program."""
    if not 1 <= parties <= MOST_PARTIES:
        raise InputError(f"parties must be between 1 and {MOST_PARTIES}, not {parties}")
    looped, once = [], []
    for entry in release.entries:
        counts = entry.counts()
        whole = sum(count * effort(cell) for cell, count in counts)
        for cell, count in counts:
            each = entry.seconds * effort(cell) / whole
            looped.append(Node(*cell, count // PASSES, count // PASSES * each))
            once.append(Node(*cell, count % PASSES, count % PASSES * each))
    order = random.Random(0)
    loops = [
        Loop(count, tuple(sorted((n for n in nodes if n.repeat), key=lambda _: order.random())))
        for count, nodes in ((1, once), (PASSES, looped))
    ]
    used = [node for loop in loops for node in loop.nodes]
    needed = max((sum(math.prod(s) + _ALIGNMENT for s in node.inputs) for node in used), default=1)
    results = max((node.output for node in used), default=0)
    messages = {
        "receive": release.receive_bytes,
        "collective": release.collective_bytes,
        "send": release.send_bytes,
    }
    return Program(
        tuple(loop for loop in loops if loop.nodes),
        {direction: size for direction, size in messages.items() if size},
        release.dtype,
        max(needed, release.memory_bytes // DTYPES[release.dtype] - results),
        parties,
        release.statement,
    )

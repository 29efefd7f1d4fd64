"""What the coordinator knows of each party, and of each request that is on its way."""

from dataclasses import dataclass, field

from phalanx.core.messages import Arrays
from phalanx.runners.network import wire
from phalanx.runners.network.link import Link


@dataclass(eq=False, slots=True)
class Question:
    """One request on its way to the parties."""

    round: int
    allowance: wire.Allowance
    tag: int = 0
    """Names the state that a party has once it commits its reply. Surveys have none."""
    layout: wire.Layout | None = None
    """What a reply in a round must hold. Surveys have none."""
    asynchronous: bool = False
    asked: dict[int, Link] = field(default_factory=dict)
    """The connection on which each party was asked."""
    faulty: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Seat:
    """One party's place in the run. It outlasts the party's connections."""

    index: int
    name: str

    link: Link | None = None
    token: str = ""
    """Tells the same party dialling again from a second one under its name."""
    address: str | None = None
    """Where its neighbours reach it."""
    ready: bool = False
    briefed: int = 0
    """How many requests of set-up this connection has been sent."""
    broke_at: float | None = None
    """When its last connection broke, unless it said that it was leaving."""

    question: Question | None = None
    """The one question that it has yet to answer."""
    asked_at: float = 0.0
    asked_by: int = 0
    """How many bytes its link has sent once that question is out."""
    prompt: bool = True
    """Whether rounds wait for it."""
    timely: bool = False
    """Whether its last reply in a round met the deadline."""
    held: Arrays = field(default_factory=dict)
    """The tensors of the last request, which need not be sent again."""

    tag: int = 0
    """That of its last acknowledged reply; 0 before any."""
    saved: int | None = None
    """The tag whose state it was last told to save."""
    lost: bool = False
    """Whether it no longer has the state that `tag` names."""
    repeated: int | None = None
    """The last round that was begun again for its sake."""
    spent: bool = False
    """Whether its privacy budget is used up."""
    done: bool = False

    replies: int = 0
    seconds: float = 0.0

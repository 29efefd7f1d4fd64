"""A party's direct connections to its neighbours in serverless training."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.peers import Inbox, Links
from phalanx.runners.network import wire
from phalanx.runners.network.audit import Audit
from phalanx.runners.network.identity import PARTY
from phalanx.runners.network.link import Link, explain
from phalanx.runners.network.switchboard import Switchboard

_MOST_SWAPS = 4
_AHEAD = 2**24
"""A tag up to this far above the current one is later; any other is from an earlier process."""
_REDIAL_SECONDS = 10.0


class Neighbours:
    """A party dials those it sends to, and is dialled by those it hears from.

    Only a neighbour's latest vector of each name is kept, so a flood takes no memory.
    """

    def __init__(
        self,
        board: Switchboard,
        audit: Audit,
        run: str,
        names: Sequence[str],
        party: int,
        union: Links,
        deadline: float,
        attend: Callable[[float], bool],
    ) -> None:
        """`attend(timeout)` serves all connections, and says whether the coordinator is there."""
        self.board, self.audit, self.run, self.names, self.party = board, audit, run, names, party
        self.addresses: list[str | None] = [None] * len(names)
        """Who is present according to the coordinator, and where."""
        self.allowance = wire.Allowance()
        self.tag = 0
        """Names the exchange in progress."""
        self.sent = 0
        # A round has up to two swaps, and the party must still reply within the deadline.
        self._patience, self._attend = deadline / 3, attend
        self._senders = {names[sender]: sender for sender in union.senders_to(party).tolist()}
        self._outgoing: dict[int, Link] = {}
        self._incoming: dict[Link, int] = {}
        self._latest: dict[int, dict[str, tuple[int, Tensor]]] = {}
        self._told: dict[tuple[int, str], int] = {}
        self._lagging: set[int] = set()
        self._redial: dict[tuple[int, str], float] = {}

    def swap(self, name: str, round: int, vectors: Tensor, links: Links) -> Inbox:
        header = {"kind": "vector", "name": name, "tag": self.tag}
        frames = wire.encode(header, wire.plain({"vector": vectors[0].clone()}))
        for receiver in links.receivers_from(self.party).tolist():
            link = self._link_to(receiver)
            # After a redial the coordinator asks again, but a neighbour takes one vector only.
            if link is None or self._told.get((receiver, name)) == self.tag:
                continue
            if link.backlog <= _MOST_SWAPS * (vectors.nbytes + 256):
                self.board.send(link, frames)
                self._told[receiver, name] = self.tag
                self.sent += vectors.nbytes

        senders, end = links.senders_to(self.party).tolist(), time.monotonic() + self._patience
        present = self._attend(0)
        while present and (awaited := [s for s in senders if self._is_awaited(s, name)]):
            if (left := end - time.monotonic()) <= 0:
                self._lagging.update(awaited)
                break
            present = self._attend(left)
        received = {}
        for sender in senders:
            tag, vector = self._latest.get(sender, {}).get(name, (0, None))
            if tag == self.tag and vector is not None and self.addresses[sender] is not None:
                received[sender] = vector
            else:
                self.audit.note("missing", self.names[sender], name, round)
        return Inbox.of_one(self.party, vectors, links, received)

    def learn(self, message: wire.Message) -> None:
        """Take the coordinator's word on who is present."""
        addresses = message.get("addresses", list)
        if len(addresses) != len(self.names) or {type(a) for a in addresses} - {str, type(None)}:
            raise wire.WireError("its list of neighbours is not valid")
        self.addresses = addresses

    def hear(self, link: Link, message: wire.Message | None) -> None:
        """Take an event of any link but the coordinator's."""
        name = link.peer.name if link.peer else None
        if message is None:
            known = self._incoming.pop(link, None) is not None or link in self._outgoing.values()
            if isinstance(link.failure, wire.WireError) or name is None:
                event = "cut off" if known and name else "refused"
                self.audit.note(event, name, f"{explain(link.failure)} ({link.address})")
            return
        try:
            if link in self._incoming:
                self._keep(self._incoming[link], message)
            else:
                self._greet(link, message)
        except wire.WireError as error:
            self.board.drop(link, error)

    def _greet(self, link: Link, hello: wire.Message) -> None:
        peer = link.peer
        assert peer is not None
        if hello.kind != "hello" or hello.get("run", str) != self.run:
            raise wire.WireError("it is not in this run")
        if self.board.identity.is_revoked(peer):
            raise wire.WireError("its certificate has been revoked")
        if peer.role != PARTY or peer.name not in self._senders:
            raise wire.WireError("it is not a neighbour")
        sender = self._senders[peer.name]
        for old in [old for old, other in self._incoming.items() if other == sender]:
            self.board.drop(old, ConnectionAbortedError("it dialled again"))
        self._incoming[link], link.allowance = sender, self.allowance

    def _keep(self, sender: int, message: wire.Message) -> None:
        latest = self._latest.setdefault(sender, {})
        name, tag = message.get("name", str), message.get("tag", int)
        repeated = name in latest and latest[name][0] == tag
        if repeated or len(latest.keys() | {name}) > _MOST_SWAPS or "vector" not in message.arrays:
            raise wire.WireError("a message that was not asked for")
        latest[name] = tag, message.tensors()["vector"]
        if tag >= self.tag - 1:
            self._lagging.discard(sender)

    def _is_awaited(self, sender: int, name: str) -> bool:
        if self.addresses[sender] is None or sender in self._lagging:
            return False
        tag, _ = self._latest.get(sender, {}).get(name, (-_AHEAD, None))
        return not 0 <= tag - self.tag < _AHEAD

    def _link_to(self, receiver: int) -> Link | None:
        address, link = self.addresses[receiver], self._outgoing.get(receiver)
        if address is None:
            return None
        if link is not None and not link.closed:
            if link.address == address:
                return link
            self.board.drop(link, ConnectionAbortedError("it has moved"))
        if time.monotonic() < self._redial.get((receiver, address), 0):
            return None
        try:
            link = self.board.dial(address, self.names[receiver], min(self._patience / 2, 5))
        except (OSError, InputError) as error:
            self._redial[receiver, address] = time.monotonic() + _REDIAL_SECONDS
            self.audit.note("unreachable", self.names[receiver], f"{explain(error)} ({address})")
            return None
        self.board.trust(link)
        self.board.send(link, wire.encode({"kind": "hello", "run": self.run}))
        self._outgoing[receiver] = link
        return link

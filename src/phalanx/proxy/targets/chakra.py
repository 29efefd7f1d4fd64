"""An MLCommons Chakra execution trace: one file for each rank, `PATH.RANK.et`.

The parties come first. If the round sends or receives, one more rank is the coordinator. Chakra
has no loops, so each pass is written out, with a node's repeats as one compute node.
"""

from pathlib import Path

from phalanx.core.errors import InputError
from phalanx.proxy.program import Node, Program
from phalanx.proxy.targets import Files

# Numbers from Chakra's et_def.proto.
_COMPUTE, _SEND, _RECEIVE, _COLLECTIVE = 4, 5, 6, 7
_INT32, _INT64, _UINT64, _BOOL = 7, 9, 13, 27
_ALL_REDUCE = 0
_SCHEMA_VERSION = "0.0.4"
MOST_NODES = 1_000_000


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


class _Rank:
    """One file: protobuf messages, each after its length."""

    def __init__(self) -> None:
        self.messages = [_field(1, _SCHEMA_VERSION.encode())]
        self.awaited: list[int] = []
        """The nodes on which the next ones depend."""

    def add(self, name: str, kind: int, micros: int = 0, **attributes: tuple[int, int]) -> int:
        number = len(self.messages) - 1
        fields = [_field(1, number), _field(2, name.encode()), _field(3, kind), _field(7, micros)]
        fields += [_field(5, other) for other in self.awaited]
        for key, value in ({"is_cpu_op": (_BOOL, 0)} | attributes).items():
            fields.append(_field(10, _field(1, key.encode()) + _field(*value)))
        self.messages.append(b"".join(fields))
        return number

    def compute(self, node: Node, width: int) -> None:
        name = f"{node.operator} {'x'.join(map(str, node.shape))} * {node.repeat}"
        sizes = {"num_ops": (_INT64, node.flops), "tensor_size": (_UINT64, node.elements * width)}
        self.awaited = [self.add(name, _COMPUTE, max(round(node.seconds * 1e6), 1), **sizes)]

    def transfer(self, kind: int, size: int | None, routes: list[tuple[int, int]]) -> None:
        """Send or receive along all the (source, destination) routes at once."""
        if size:
            self.awaited = [
                self.add(
                    "send" if kind == _SEND else "receive",
                    kind,
                    comm_size=(_INT64, size),
                    comm_src=(_INT32, source),
                    comm_dst=(_INT32, destination),
                    comm_tag=(_INT32, 0),
                )
                for source, destination in routes
            ]

    def all_reduce(self, size: int | None) -> None:
        if size:
            about = {"comm_type": (_INT64, _ALL_REDUCE), "comm_size": (_INT64, size)}
            self.awaited = [self.add("all-reduce", _COLLECTIVE, 0, **about)]

    def content(self) -> bytes:
        return b"".join(_varint(len(message)) + message for message in self.messages)


def files(program: Program, path: Path) -> Files:
    down, among, up = map(program.message_bytes.get, ("receive", "collective", "send"))
    parties = range(program.parties if program.message_bytes else 1)
    if len(parties) * sum(1 for _ in program.unrolled()) > MOST_NODES:
        raise InputError(f"the trace would have over {MOST_NODES:,} nodes; use fewer parties")
    hub, ranks = len(parties), []
    for party in parties:
        ranks.append(rank := _Rank())
        rank.transfer(_RECEIVE, down, [(hub, party)])
        for node in program.unrolled():
            rank.compute(node, program.width)
        rank.all_reduce(among)
        rank.transfer(_SEND, up, [(party, hub)])
    if down or up:
        ranks.append(rank := _Rank())
        rank.transfer(_SEND, down, [(hub, party) for party in parties])
        rank.all_reduce(among)  # a collective without a group waits for every rank
        rank.transfer(_RECEIVE, up, [(party, hub) for party in parties])
    stem = str(path).removesuffix(".et")
    return {Path(f"{stem}.{number}.et"): rank.content() for number, rank in enumerate(ranks)}

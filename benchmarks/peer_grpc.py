"""A bare gRPC round under mutual TLS: bytes out to every party and back, with no other work.

    python -m benchmarks.peer_grpc IDENTITIES BYTES ROUNDS NAME...

It prints the seconds of one round for each of gRPC's two server interfaces.
"""

import asyncio
import json
import multiprocessing
import queue
import sys
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.optimization_target", "latency"),
]
WARM_UP = 3


def pems(folder: Path) -> list[bytes]:
    return [(folder / f"{name}.pem").read_bytes() for name in ("authority", "key", "certificate")]


def party(identity: Path, ports: Any) -> None:
    """Echoes on one stream to each port that it is given."""
    credentials = grpc.ssl_channel_credentials(*pems(identity))
    for port in iter(ports.get, None):
        replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials, OPTIONS) as channel:
            for request in channel.stream_stream("/peer/rounds")(iter(replies.get, None)):
                replies.put(request)
            replies.put(None)


def listen(server: Any, handler: Any, identity: Path) -> int:
    root, key, certificate = pems(identity)
    methods = {"rounds": grpc.stream_stream_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("peer", methods)])
    credentials = grpc.ssl_server_credentials([(key, certificate)], root, require_client_auth=True)
    return int(server.add_secure_port("127.0.0.1:0", credentials))


def threaded(identity: Path, payload: bytes, rounds: int, ports: list[Any]) -> float:
    outboxes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def stream(replies: Iterator[bytes], context: Any) -> Iterator[bytes]:
        outboxes.put(outbox := queue.SimpleQueue())
        for request in iter(outbox.get, None):
            yield request
            inbox.put(next(replies))

    server = grpc.server(ThreadPoolExecutor(len(ports)), options=OPTIONS)
    port = listen(server, stream, identity)
    server.start()
    for each in ports:
        each.put(port)
    seats, times = [outboxes.get() for _ in ports], []
    for _ in range(WARM_UP + rounds):
        for seat in seats:
            seat.put(payload)
        for _ in seats:
            inbox.get()
        times.append(time.perf_counter())
    for seat in seats:
        seat.put(None)
    server.stop(10).wait()
    return (times[-1] - times[WARM_UP - 1]) / rounds


async def asynchronous(identity: Path, payload: bytes, rounds: int, ports: list[Any]) -> float:
    arrivals: asyncio.Queue[Any] = asyncio.Queue()
    over = asyncio.Event()

    async def stream(replies: AsyncIterator[bytes], context: Any) -> None:
        await arrivals.put(context)
        await over.wait()

    async def trip(context: Any) -> None:
        await context.write(payload)
        await context.read()

    server = grpc.aio.server(options=OPTIONS)
    port = listen(server, stream, identity)
    await server.start()
    for each in ports:
        each.put(port)
    seats, times = [await arrivals.get() for _ in ports], []
    for _ in range(WARM_UP + rounds):
        await asyncio.gather(*map(trip, seats))
        times.append(time.perf_counter())
    over.set()
    await server.stop(10)
    return (times[-1] - times[WARM_UP - 1]) / rounds


def main(identities: Path, size: int, rounds: int, names: list[str]) -> None:
    forking = multiprocessing.get_context("fork")  # before gRPC has started any thread
    ports = [forking.SimpleQueue() for _ in names]
    for name, each in zip(names, ports, strict=True):
        forking.Process(target=party, args=(identities / name, each), daemon=True).start()
    job = identities / "coordinator", bytes(size), rounds, ports
    print(json.dumps({"threads": threaded(*job), "asyncio": asyncio.run(asynchronous(*job))}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])

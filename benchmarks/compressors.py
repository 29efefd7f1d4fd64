"""Each compressor's encoding and decoding, beside one pass over its input.

python -m benchmarks.compressors [ROWSxCOLUMNS ...]
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.harness import print_table, seconds, side_by_side
from phalanx.compressors import Compressor

SHAPES = ["25x1000000", "20x79510", "16x123"]
SPECS = [
    {"name": "rand-k", "fraction": 0.1},
    {"name": "top-k", "fraction": 0.1},
    {"name": "qsgd", "levels": 127},
    {"name": "qsgd", "levels": 3},
    {"name": "natural"},
]


def measurements(count: int, size: int) -> Iterator[list[object]]:
    vectors = torch.from_numpy(np.random.default_rng(0).standard_normal((count, size), np.float32))
    calls = max(1_000_000 // vectors.numel(), 1)
    for spec in SPECS:
        compressor = Compressor.make(spec)
        encode = partial(compressor.compress, vectors, 0, np.arange(count))
        message = encode()
        decode = partial(compressor.decompress, message, size)
        decode()
        actions = {"pass": vectors.sum, "encode": encode, "decode": decode}
        times = side_by_side({k: partial(seconds, action, calls) for k, action in actions.items()})
        bits = 8 * sum(array.nbytes for array in message.values()) / vectors.numel()
        passes = (times["encode"] + times["decode"]) / times["pass"]
        name = " ".join(map(str, spec.values()))
        yield [name, bits, *(time * 1e3 for time in times.values()), f"{passes:.1f}"]


if __name__ == "__main__":
    for shape in sys.argv[1:] or SHAPES:
        print(f"\n{shape}, {torch.get_num_threads()} threads\n")
        header = ["compressor", "bits a value", "one pass (ms)", "encode (ms)", "decode (ms)"]
        print_table([*header, "both, in passes"], measurements(*map(int, shape.split("x"))))

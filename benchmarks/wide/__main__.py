"""Time everything, each beside its peer or its bare arithmetic.

    python -m benchmarks.wide [GROUP ...] [WORD ...]

Any other word keeps only the rows and jobs of that name.
"""

import sys

from benchmarks.harness import print_table
from benchmarks.wide import commands, growth, parts, readers, training

GROUPS = {
    "methods": training.methods,
    "objectives": training.objectives,
    "aggregators": parts.aggregators,
    "compressors": parts.compressors,
    "readers": readers.readers,
    "commands": commands.commands,
    "growth": growth.growth,
}

if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word not in GROUPS]
    for group in [word for word in sys.argv[1:] if word in GROUPS] or GROUPS:
        print(f"\n{group}: {(GROUPS[group].__doc__ or '').strip()}\n")
        rows = GROUPS[group](words)
        print_table(next(rows), rows)

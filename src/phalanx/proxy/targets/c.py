"""One C99 file: portable loops for the basic operators, driven by the program as a table."""

import math
import textwrap
from pathlib import Path

from phalanx.proxy.program import Program
from phalanx.proxy.targets import Files


def files(program: Program, path: Path) -> Files:
    rows: list[str] = []
    loops, arena, result = [], program.arena_elements, 1
    for loop in program.lowered(native=()):
        loops.append(f"{{{loop.count}, {len(rows)}, {len(rows) + len(loop.nodes)}}}")
        for node in loop.nodes:
            sizes = ", ".join(map(str, (*node.shape, 1, 1)[:3]))
            rows.append(
                f"    {{{node.operator.upper().replace('-', '_')}, {sizes}, {node.repeat}u}},"
            )
            arena = max(arena, sum(map(math.prod, node.inputs)))
            result = max(result, node.output)
    table = [
        f"typedef {'double' if program.dtype == 'float64' else 'float'} real;",
        f"static const size_t ARENA = {arena}u, RESULT = {result}u;",
        "static const struct node NODES[] = {",
        *rows,
        "};",
        f"static const struct loop LOOPS[] = {{{', '.join(loops)}}};",
    ]
    runtime = Path(__file__).with_name("c_runtime.c").read_text(encoding="utf-8")
    notice = textwrap.indent(textwrap.fill(program.notice, 97), "// ")
    return {path: f"{notice}\n\n" + runtime.replace("/* PROGRAM */", "\n".join(table))}

"""A script that needs only PyTorch: the runtime's source, then the program as a table."""

import json
import textwrap
from pathlib import Path
from typing import Any

from phalanx.proxy.catalogue import OPERATORS
from phalanx.proxy.program import Node, Program
from phalanx.proxy.targets import Files


def files(program: Program, path: Path) -> Files:
    notice = textwrap.indent(textwrap.fill(program.notice, 98), "# ")
    runtime = Path(__file__).with_name("torch_runtime.py").read_text(encoding="utf-8")
    table = json.dumps(program_table(program)).replace('{"operator"', '\n    {"operator"')
    start = 'if __name__ == "__main__":\n    main(PROGRAM)\n'
    return {path: f"{notice}\n{runtime}\n\nPROGRAM = {table}\n\n{start}"}


def program_table(program: Program) -> dict[str, Any]:
    """The program as the runtime takes it."""
    return {
        "dtype": program.dtype,
        "arena_elements": program.arena_elements,
        "message_bytes": program.message_bytes,
        "loops": [
            {"count": loop.count, "nodes": list(map(node_table, loop.nodes))}
            for loop in program.loops
        ],
    }


def node_table(node: Node) -> dict[str, Any]:
    return {
        "operator": node.operator,
        "repeat": node.repeat,
        "settings": node.shape[: OPERATORS[node.operator].settings],
        "inputs": node.inputs,
    }

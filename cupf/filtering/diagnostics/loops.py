"""Warns of particles that ran out of a loop's rounds."""

from typing import Any

import numpy as np

from cupf.errors import warn
from cupf.ir.loops import loop_at
from cupf.ir.program import Program


def warn_of_unfinished(program: Program, unfinished: Any) -> None:
    """Once, if any of `unfinished` is not 0. It tells only how many rounds the loop had, so all such are named."""
    if not (most := int(np.max(unfinished, initial=0))):
        return
    loops = [
        (rounds, graph.lines.get(index))
        for graph in program.graphs.values()
        for index, node in enumerate(graph.nodes)
        if node.op == "loop" and node.detail and max(rounds := loop_at(graph.nodes, index).rounds, 1) == most
    ]
    where = " or".join(sorted({f' in file "{line[0]}", line {line[1]}' for _, line in loops if line}))
    warn(
        f"Some particles had not met `until` after the {loops[0][0]:,} round(s) of the cupf.loop{where}. "
        "They went on with the carry as it then was, so the results may be wrong. Raise n, or check the condition."
    )

"""Warns of particles that ran out of a loop's rounds."""

from cupf.errors import warn
from cupf.ir.loops import loop_at
from cupf.ir.program import Program


def warn_of_unfinished(program: Program, rounds: int) -> None:
    """An engine tells only how many rounds the loop had, so all such loops are named."""
    places = {
        f' in file "{graph.lines[index][0]}", line {graph.lines[index][1]}'
        for graph in program.graphs.values()
        for index, node in enumerate(graph.nodes)
        if node.op == "loop" and node.detail and loop_at(graph.nodes, index).rounds == rounds and index in graph.lines
    }
    where = " or".join(sorted(places))
    warn(
        f"Some particles had not met `until` after the {rounds:,} round(s) of the cupf.loop{where}. "
        "They went on with the carry as it then was, so the results may be wrong. Raise n, or check the condition."
    )

"""Copies a stage into a new graph. A rewrite of a Program records its own nodes there, before or after the copy."""

from cupf.ir.graph import Graph, Node, StageGraph


def copy_stage(stage: StageGraph, graph: Graph, replacements: dict[Node, int]) -> StageGraph:
    """The stage as part of `graph`, with some of its leaves replaced by nodes that are there already.

    A replacement has the level and the kind of its leaf. The stage's draws are numbered after those of `graph`, so
    that the two stay independent.
    """
    copies: list[int] = []
    for node in stage.nodes:
        if node in replacements:
            copies.append(replacements[node])
        else:
            detail = node.detail + graph.draws[node.op] if node.op in stage.draws else node.detail
            copies.append(graph.append(node._replace(args=tuple(copies[arg] for arg in node.args), detail=detail)))
    graph.draws += stage.draws
    writes = {position: copies[index] for position, index in stage.writes.items()}
    weight, observed, unfinished = (
        None if index is None else copies[index] for index in (stage.weight, stage.observed, stage.unfinished)
    )
    lines = {copies[index]: line for index, line in stage.lines.items()}
    return StageGraph(graph.nodes, graph.draws, writes, weight, observed, stage.attributes, lines, unfinished)

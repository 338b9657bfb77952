"""Sorts the recorded operations by how often they run, and drops those that nothing needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cupf.ir.graph import BOOLEAN, FILTER, PARTICLE, REAL, STEP, WIDE, Graph, Node
from cupf.ir.operations import SAMPLERS
from cupf.ir.program import Feed, Stage


@dataclass
class Draft:
    """A stage as it was recorded. The numbers are nodes of `graph`."""

    graph: Graph
    writes: dict[int, int] = field(default_factory=dict)  # by position in the state
    weight: int | None = None
    observed: int | None = None


def needed(nodes: list[Node], outputs: Iterable[int]) -> list[int]:
    """The nodes that the outputs depend on, in order."""
    live = set(outputs)
    for index in range(max(live, default=-1), -1, -1):
        if index in live:
            live.update(nodes[index].args)
    return sorted(live)


class Recipe:
    """The filter-level nodes of all stages. A slot is known by its node until all of them have their places."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.narrow: dict[int, bool] = {}  # for each node that is a slot

    def slots(self) -> tuple[int, ...]:
        return tuple(sorted(self.narrow, key=lambda node: not self.narrow[node]))


class _Lowering:
    def __init__(self, draft: Draft, recipe: Recipe) -> None:
        self.source, self.recipe = draft.graph.nodes, recipe
        self.setup: list[Node] = []
        self.body: list[Node] = []
        self.feeds: list[Feed] = []
        self.row: dict[tuple[int, str], int] = {}
        self.places: dict[int, int] = {}  # each node's index in the list of its own level
        self.leaves: dict[tuple[int, int, str], int] = {}

        # An operation's hoisted arguments must be lowered before it, but leaves wait for their first use.
        roots = [index for index in (*draft.writes.values(), draft.weight, draft.observed) if index is not None]
        self.live = needed(self.source, roots)
        for index in self.live:
            if self.source[index].level != PARTICLE:
                self._lower(index)
        if draft.observed is not None:
            self.row[self._read(draft.observed, STEP, BOOLEAN), BOOLEAN] = 0
        for index in self.live:
            if self.source[index].level == PARTICLE and self.source[index].args:
                self._lower(index)
        self.writes = tuple((at, self._read(index, PARTICLE, REAL)) for at, index in sorted(draft.writes.items()))
        self.weight = None if draft.weight is None else self._read(draft.weight, PARTICLE, REAL)

    def _lower(self, index: int) -> None:
        node = self.source[index]
        kinds = [self.source[arg].kind for arg in node.args]
        numbers = WIDE if WIDE in kinds else REAL
        args = tuple(
            self._read(arg, node.level, BOOLEAN if kind == BOOLEAN else numbers)
            for arg, kind in zip(node.args, kinds, strict=True)
        )
        if node.op == "feed":
            self.feeds.append(node.detail)
            node = node._replace(detail=len(self.feeds) - 1)
        self.places[index] = self._append(node._replace(args=args))

    def _append(self, node: Node) -> int:
        nodes = (self.recipe.nodes, self.setup, self.body)[node.level]
        nodes.append(node)
        return len(nodes) - 1

    def _read(self, index: int, level: int, kind: str) -> int:
        """The place, in the list of `level`, of a node of that level or of the leaf that stands for a hoisted one."""
        node = self.source[index]
        if node.level == level:
            if index not in self.places:
                self._lower(index)
            return self.places[index]
        if (index, level, kind) not in self.leaves:
            place = self.places[index]
            if node.op == "literal":
                op, detail = "literal", node.detail
            elif node.level == FILTER:
                op, detail = "slot", place
                self.recipe.narrow[place] = self.recipe.narrow.get(place) or (level == PARTICLE and kind != WIDE)
            else:
                op, detail = "row", self.row.setdefault((place, kind), len(self.row))
            self.leaves[index, level, kind] = self._append(Node(op, (), level, kind, detail))
        return self.leaves[index, level, kind]


def lower(drafts: dict[str, Draft], n_states: int) -> tuple[dict[str, Stage], Recipe]:
    recipe = Recipe()
    lowered = {name: _Lowering(_without_idle_outputs(draft), recipe) for name, draft in drafts.items()}
    slots = {node: slot for slot, node in enumerate(recipe.slots())}

    def placed(nodes: list[Node]) -> tuple[Node, ...]:
        places = {"slot": slots.__getitem__, "state": lambda position: position % n_states}
        return tuple(
            node._replace(detail=places[node.op](node.detail)) if node.op in places else node for node in nodes
        )

    stages = {
        name: Stage(
            feeds=tuple(parts.feeds),
            setup=placed(parts.setup),
            row=tuple(parts.row),
            body=placed(parts.body),
            writes=parts.writes,
            weight=parts.weight,
            observes=drafts[name].observed is not None,
            n_normals=drafts[name].graph.draws["normal"],
            n_uniforms=drafts[name].graph.draws["uniform"],
            has_samplers=any(node.op in SAMPLERS for node in parts.body),
        )
        for name, parts in lowered.items()
    }
    return stages, recipe


def _without_idle_outputs(draft: Draft) -> Draft:
    graph = draft.graph
    writes = {
        at: index for at, index in draft.writes.items() if graph.nodes[index] != Node("state", (), PARTICLE, REAL, at)
    }
    weight = None if draft.weight is None or graph.is_literal(draft.weight, 0) else draft.weight
    return Draft(graph, writes, weight, draft.observed)

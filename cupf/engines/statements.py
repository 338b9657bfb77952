"""Writes a list of nodes as C statements. A wide node that is not stored is worked out in the loop that reads it.

With `lanes` above 1, that many threads share a particle. They all work out its numbers, and take turns at the values
of the outermost loop over an array.
"""

import contextlib
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupf.engines import costs
from cupf.engines.expressions import call, checked_position, literal, type_of
from cupf.engines.indices import NO_LOOP, Index, Spelling
from cupf.engines.interleaving import can_interleave, interleaved
from cupf.engines.placement import ARRAYS, stored_nodes
from cupf.ir.arrays import from_positions
from cupf.ir.graph import OUTSIDE, PARTICLE, Node
from cupf.ir.loops import bodies_of, loop_at, repeats_of, scopes_of
from cupf.ir.operations import IDENTITIES, MATRIX_OPERATIONS, OPERATIONS, SAMPLERS

# In instructions. A thread's arrays stay in its registers only if every loop over them is unrolled.
_UNROLLED, _UNROLLED_INNER, _SHORT_ROUND = 6000, 600, 250
_BETWEEN_CHECKS = 1 << 17  # of whether the launch should stop


class Place(NamedTuple):
    """An array in C, and where in it a node's values start."""

    name: str
    start: int = 0
    own: bool = False  # whether it is the particle's, and not shared


class Array(NamedTuple):
    """One that the statements need, from one of the outermost statements to another."""

    node: Node
    first: int
    last: int


class Statements:
    """`leaf` spells a leaf's value, given its position as C. The outputs are then assigned, with `assign`."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[int], leaf: Callable[[Node, str, str], str], spelling: Spelling,
        lanes: int = 1, prefix: str = "",
    ) -> None:  # fmt: skip
        self.lines: list[str] = []
        self.arrays: dict[str, Array] = {}  # for the caller to declare; their names begin with `prefix`
        self.has_loops = False  # that are not unrolled
        self.indexes_memory = False  # whether one of them reads the particle's arrays, which no registers can then hold
        self._nodes, self._leaf, self._spelling, self._lanes, self._prefix = nodes, leaf, spelling, lanes, prefix
        self._stored, self._bodies = stored_nodes(nodes, outputs), bodies_of(nodes)
        self._paired = {node.args for node in nodes if node.op == "sin"} & {n.args for n in nodes if n.op == "cos"}
        self._known = ChainMap[Any, str]()  # the values that the open loops over arrays have worked out
        self._spread = False  # whether the lanes are taking turns
        self._reads_own = False  # whether the open loop reads an array of the particle's own
        self._work = 0  # the instructions in a round of it
        self._budget = _UNROLLED  # those that are left for unrolling
        self._clock = 0  # counts the outermost statements
        self._names = 0
        for index in self._bodies[OUTSIDE]:
            self._statement(index)
            self._clock += 1

    def assign(self, targets: Sequence[tuple[Place, int]]) -> None:
        """Gives the places those nodes' values. Each loop works out all its values before it stores any."""
        by_size = defaultdict(list)
        for place, index in targets:
            by_size[self._nodes[index].size].append((place, index))
        numbers = by_size.pop(1, [])
        for size, group in by_size.items():
            with self._storing(), self._loop(NO_LOOP, size) as at:
                values = [self._value(index, at) for _, index in group]
                for (place, _), value in zip(group, values, strict=True):
                    self.lines.append(f"{self._element(place, at)} = {value};")
        with self._storing() if numbers else contextlib.nullcontext():
            self.lines += [f"{self._one_lane}{self._element(place, NO_LOOP)} = v{index};" for place, index in numbers]

    def _statement(self, index: int) -> None:
        node = self._nodes[index]
        if node.op == "loop":
            self._rounds(index)
        elif node.op in MATRIX_OPERATIONS:
            self.lines.append(f"{type_of(node)} v{index}[] = {{{', '.join(f'v{arg}' for arg in node.args)}}};")
            self.lines.append(f"{MATRIX_OPERATIONS[node.op].spelling}<{math.isqrt(len(node.args))}>(v{index});")
        elif node.size == 1:
            value = self._expression(index, NO_LOOP)
            self.lines.append(f"const {type_of(node)} v{index} = {value};")
        elif node.op == "join":
            self._join(index)
        elif node.op == "scan":
            self._scan(index)
        elif index in self._stored:
            # A few long sums are each shared among the lanes.
            few = node.op in ("reduce", "matmul") and node.size < min(self._lanes, _terms_of(node))
            with self._storing(), self._loop(NO_LOOP, node.size, spread=not few) as at:
                value = self._expression(index, at)
                self.lines.append(f"{self._one_lane}{self._element(self._place(index), at)} = {value};")

    def _value(self, index: int, at: Index) -> str:
        """The name of a variable that holds the node's value at those positions."""
        node = self._nodes[index]
        if node.size == 1:
            return f"v{index}"
        key = index, at.variables, at.positions.shape, at.positions.tobytes()
        if key not in self._known:
            if index in self._stored or node.op in ARRAYS:
                value = self._read(index, self._spelling.of(at))
            else:
                value = self._expression(index, at)
            if node.op == "convert" or not value.isidentifier():  # it is the declaration that converts
                name = self._new_name("w")
                self.lines.append(f"const {type_of(node)} {name} = {value};")
                value = name
            self._known[key] = value
        return self._known[key]

    def _expression(self, index: int, at: Index) -> str:
        node = self._nodes[index]
        self._work += costs.instructions(node)
        if not node.args:
            return self._leaf(node, self._spelling.of(at) if node.size > 1 else "", self._dealer)
        if node.op == "result":
            return f"c{loop_at(self._nodes, node.args[0]).carried[node.detail]}"
        if node.op == "element":
            is_matrix = self._nodes[node.args[0]].op in MATRIX_OPERATIONS
            return f"v{node.args[0]}[{node.detail}]" if is_matrix else self._read(node.args[0], str(node.detail))
        if node.op == "gather":
            return self._value(node.args[0], at._replace(positions=from_positions(node.detail)[at.positions]))
        if node.op in ("reduce", "matmul"):
            return self._sum(node, at)
        if node.op in ("look_up", "take"):
            return self._look_up(node, at)
        args = [self._value(arg, at) for arg in node.args]
        if node.op in ("next_normal", "next_uniform"):
            return f"{self._dealer}.{node.op}()"
        if node.op in SAMPLERS:
            return call(SAMPLERS[node.op].spelling, [f"{self._dealer}.stream", *args])
        if node.op == "divide" and node.size > self._nodes[node.args[1]].size:
            return call("operations::divide_by_same", args)
        if node.op in ("sin", "cos") and node.size > 1 and node.args in self._paired:
            return self._sine_and_cosine(node, args[0])
        return args[0] if node.op == "fill" else call(OPERATIONS[node.op].spelling, args)

    def _sine_and_cosine(self, node: Node, angle: str) -> str:
        """They share the reduction of the angle."""
        if ("sincos", angle) not in self._known:
            name = self._known["sincos", angle] = self._new_name("w")
            self.lines.append(f"const auto {name} = operations::sine_and_cosine({angle});")
        return f"{self._known['sincos', angle]}.{node.op}"

    def _look_up(self, node: Node, at: Index) -> str:
        (start, axes), indices = node.detail, node.args[node.op == "take" :]
        valid, terms = checked_position(
            self._nodes, axes, {index: self._value(index, at) for index in indices}, indices
        )
        if isinstance(start, bytes):
            start = self._spelling.of(at._replace(positions=from_positions(start)[at.positions]))
        position = " + ".join([str(start), *terms])
        table = "real_tables" if type_of(node) == "real" else "tables"
        found = self._read(node.args[0], position) if node.op == "take" else f"{table}[{position}]"
        return f"{valid} ? {found} : not_a_number()"

    def _sum(self, node: Node, at: Index) -> str:
        """Of a reduction's or a product's terms."""
        op, total, kind = "add" if node.op == "matmul" else node.detail[0], self._new_name("w"), type_of(node)
        shared = self._lanes > 1 and not self._spread
        self.lines.append(f"{kind} {total} = {literal(IDENTITIES[op], np.dtype(np.float32))};")
        with self._loop(at, _terms_of(node)) as inner:
            variable, first = inner.variables[-1], at.positions
            if node.op == "reduce":
                term = self._value(node.args[0], at.within(variable, node.detail[1], first * node.detail[1]))
            else:
                _, n, m, p = node.detail
                left = at.within(variable, m, first // (n * p) * m * n + first // p % n, n)
                right = at.within(variable, m, first // (n * p) * m * p + first % p, p)
                term = f"{self._value(node.args[0], left)} * {self._value(node.args[1], right)}"
            self._work += costs.instructions(node)
            self.lines.append(f"{total} = {call(OPERATIONS[op].spelling, [total, term])};")
        if shared:
            combined = call(OPERATIONS[op].spelling, ["a", "b"])
            self.lines.append(f"{total} = warp_reduce({total}, []({kind} a, {kind} b) {{ return {combined}; }});")
        return total

    def _join(self, index: int) -> None:
        """The numbers go in together, and each wide part in a loop of its own."""
        place, numbers, wide = self._place(index), list[tuple[Place, int]](), list[tuple[Place, int]]()
        for arg in self._nodes[index].args:
            size = self._nodes[arg].size
            (numbers if size == 1 else wide).append((place, arg))
            place = place._replace(start=place.start + size)
        self.assign(numbers)
        for part in wide:
            self.assign([part])

    def _scan(self, index: int) -> None:
        node, place = self._nodes[index], self._place(index)
        op, length = node.detail
        self.assign([(place, node.args[0])])
        with self._storing(), self._loop(NO_LOOP, node.size // length) as row:
            start, total = row.positions * length, self._new_name("w")
            self.lines.append(f"{type_of(node)} {total} = {self._element(place, row._replace(positions=start))};")
            with self._loop(row, length - 1) as inner:
                element = self._element(place, row.within(inner.variables[-1], length - 1, start + 1))
                self._work += costs.instructions(node)
                self.lines.append(f"{element} = {total} = {call(OPERATIONS[op].spelling, [total, element])};")

    def _rounds(self, index: int) -> None:
        """A loop of the model's own."""
        loop, nodes, self.has_loops = loop_at(self._nodes, index), self._nodes, True
        k, numbers = (
            f"k{loop.counter}",
            [each for each in zip(loop.carried, loop.first, loop.following, strict=True) if nodes[each[0]].size == 1],
        )
        wide = [each for each in zip(loop.carried, loop.first, loop.following, strict=True) if nodes[each[0]].size > 1]
        self.lines += [f"{type_of(nodes[carried])} c{carried} = v{first};" for carried, first, _ in numbers]
        for carried, first, _ in wide:
            self.assign([(self._place(carried), first)])
        start, going = len(self.lines), f" && !c{loop.carried[0]}" * loop.stops
        self.lines += self._stop_check(loop.counter, loop.rounds)
        self.lines.append(f"const real v{loop.counter} = {k};")
        self.lines += [f"const {type_of(nodes[carried])} v{carried} = c{carried};" for carried, *_ in numbers]
        for inner in self._bodies[loop.counter]:
            self._statement(inner)
        self.assign([(self._place(carried), following) for carried, _, following in wide])
        self.lines += [f"c{carried} = v{following};" for carried, _, following in numbers]
        self._enclose(start, "1", f"for (int {k} = 0; {k} < {loop.rounds}{going}; ++{k})")

    def _stop_check(self, counter: int, rounds: int) -> list[str]:
        """A long loop looks now and then whether Ctrl-C was pressed."""
        nodes, scopes, inside = self._nodes, scopes_of(self._nodes), {counter}
        for index, node in enumerate(nodes):
            inside |= {index} if node.op == "counter" and inside.intersection(node.args) else set()
        total = sum(count for count, scope in zip(costs.counts(nodes), scopes, strict=True) if scope in inside)
        every = 1 << (_BETWEEN_CHECKS * repeats_of(nodes)[counter] // max(total, 1)).bit_length()
        stopped = "warp_uniform(context.is_stopped())" if self._lanes > 1 else "context.is_stopped()"
        return [f"if (k{counter} % {every} == {every - 1} && {stopped}) break;"] * (every <= rounds)

    @contextlib.contextmanager
    def _loop(self, outer: Index, count: int, spread: bool = True) -> Iterator[Index]:
        """Over an array's values. What is written within it is its body."""
        variable, start, spread = self._new_name("i"), len(self.lines), spread and self._lanes > 1 and not self._spread
        work, reads_own, self._work, self._reads_own = self._work, self._reads_own, 1, False
        self._known, self._spread = self._known.new_child(), self._spread or spread
        yield outer.within(variable, count, outer.positions * count)
        self._known, self._spread = self._known.parents, self._spread and not spread
        room = min(self._budget, _UNROLLED_INNER) if outer.variables else self._budget
        unrolled = self._lanes == 1 and self._reads_own and (count * self._work <= room or self._work == 1)
        self._budget -= unrolled * (not outer.variables) * count * (self._work - 1)
        self.has_loops |= not unrolled
        self.indexes_memory |= self._reads_own and not unrolled
        times, step = "" if unrolled else "4" if self._work <= _SHORT_ROUND else "1", self._lanes if spread else 1
        if spread:  # all lanes count the same turns, so that the compiler knows how many there are
            guard = [f"if ({variable} >= {count}) break;"] * (count % step > 0)
            self.lines[start:start] = [f"const int {variable} = {variable}_turn + lane_index();", *guard]
            variable += "_turn"
        if times == "4" and not spread and can_interleave(self.lines[start:]):
            self.lines[start:] = interleaved(variable, count, self.lines[start:])
        else:
            self._enclose(start, times, f"for (int {variable} = 0; {variable} < {count}; {variable} += {step})")
        self._work, self._reads_own = work + count * self._work, reads_own or self._reads_own

    def _enclose(self, start: int, unrolled: str, head: str) -> None:
        self.lines[start:] = [
            f"#pragma unroll {unrolled}".strip(),
            f"{head} {{",
            *(f"  {line}" for line in self.lines[start:]),
            "}",
        ]

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        """No lane may still be reading what is overwritten, nor read what is not yet written."""
        barrier = ["__syncwarp();"] * (self._lanes > 1)
        self.lines += barrier * (self.lines[-1:] != barrier)
        yield
        self.lines += barrier

    @property
    def _one_lane(self) -> str:
        return "if (lane_index() == 0) " * (self._lanes > 1 and not self._spread)

    @property
    def _dealer(self) -> str:
        return "lane_dealer" if self._spread else "dealer"

    def _new_name(self, letter: str) -> str:
        self._names += 1
        return f"{letter}{self._names}"

    def _place(self, index: int) -> Place:
        node = self._nodes[index]
        if node.op == "result":
            return self._place(loop_at(self._nodes, node.args[0]).carried[node.detail])
        name = f"{self._prefix}a{index}"
        self.arrays[name] = self.arrays.get(name, Array(node, self._clock, 0))._replace(last=self._clock)
        return Place(name, 0, node.level == PARTICLE)

    def _element(self, place: Place, at: Index) -> str:
        self._reads_own |= place.own
        return f"{place.name}[{self._spelling.of(at, place.start)}]"

    def _read(self, index: int, position: str) -> str:
        """One of the values of a node that is an array."""
        node = self._nodes[index]
        if index in self._stored or node.args:
            self._reads_own |= node.level == PARTICLE
            return f"{self._place(index).name}[{position}]"
        self._reads_own |= node.op == "state"
        return self._leaf(node, position, self._dealer)


def _terms_of(node: Node) -> int:
    return node.detail[1 if node.op == "reduce" else 2]

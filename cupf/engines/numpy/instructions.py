"""A stage's body as calls of NumPy, one for each node, on all the particles at once."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cupf.ir.arrays import from_positions
from cupf.ir.graph import BOOLEAN, DOUBLE, OUTSIDE, Node
from cupf.ir.interpreter import function_of
from cupf.ir.loops import Loop, bodies_of, last_uses, loop_at, read_by_loop
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS, SAMPLERS

_LEAST_NARROWED = 512  # particles; NumPy takes no less time over fewer


class Instruction(NamedTuple):
    result: int
    function: Any  # for a loop, a _LoopBody
    args: tuple[int, ...]
    freed: list[int]
    spare: int | None  # an argument whose array may take the result
    draws: bool
    axis: tuple[int, ...]  # the first of a wide result


class _LoopBody(NamedTuple):
    loop: Loop
    instructions: list[Instruction]
    dtype: np.dtype
    reads: list[int]  # the nodes outside it


def dtype_of(node: Node, dtype: np.dtype) -> np.dtype:
    return np.dtype({BOOLEAN: bool, DOUBLE: np.float64}.get(node.kind, dtype))


def instructions_of(body: Sequence[Node], outputs: list[int], tables: np.ndarray, dtype: np.dtype) -> list[Instruction]:
    body, matrices = _with_sparse_products(body, outputs, tables, dtype)
    # A ufunc's result is a new array. Any other function may hand back one of its arguments.
    fresh = [node.op in OPERATIONS and isinstance(OPERATIONS[node.op].function, np.ufunc) for node in body]
    shared = {arg for node, is_ufunc in zip(body, fresh, strict=True) if not is_ufunc for arg in node.args}
    bodies, freed = bodies_of(body), last_uses(body, outputs)
    real_tables = tables.astype(dtype, copy=False) if any(node.op == "look_up" for node in body) else tables

    def instruction(index: int) -> Instruction:
        node = body[index]
        function: Any
        if node.op == "loop":
            function = _LoopBody(loop_at(body, index), within(node.args[0]), dtype, read_by_loop(body, index))
        elif index in matrices:
            function = functools.partial(_times, matrices[index])
        elif node.op in SAMPLERS:
            function = SAMPLERS[node.op].function
        else:
            function = function_of(node, tables if node.kind == DOUBLE else real_tables, dtype_of(node, dtype))
        spares = (arg for arg in freed[index] if fresh[arg] and arg not in shared and body[arg].kind == node.kind)
        spare, axis = next(spares, None) if fresh[index] else None, (node.size,) * (node.size > 1)
        return Instruction(index, function, node.args, freed[index], spare, node.op in SAMPLERS, axis)

    def within(scope: int) -> list[Instruction]:
        return [instruction(index) for index in bodies[scope] if body[index].args]

    return within(OUTSIDE)


def _with_sparse_products(
    body: Sequence[Node], outputs: list[int], tables: np.ndarray, dtype: np.dtype
) -> tuple[list[Node], dict[int, Any]]:
    """Makes one call of each sum of plain numbers times picked values, so that its terms are never all held."""
    nodes, matrices = list(body), {}
    uses = Counter([*outputs, *(arg for node in body for arg in node.args)])
    for index, node in enumerate(body):
        if node.op != "reduce" or node.detail[0] != "add" or uses[node.args[0]] > 1:
            continue
        terms = body[node.args[0]]
        if terms.op not in ("multiply", "multiply_nonzero"):
            continue
        swapped = terms.op == "multiply" and body[terms.args[0]].op == "gather"
        factors, picked = terms.args[::-1] if swapped else terms.args
        if body[factors].op != "numbers" or body[picked].op != "gather":
            continue
        entries = tables[body[factors].detail :][: terms.size].astype(dtype_of(node, dtype))
        columns, starts = from_positions(body[picked].detail).copy(), np.arange(0, terms.size + 1, node.detail[1])
        matrices[index] = sparse.csr_array((entries, columns, starts), (node.size, body[body[picked].args[0]].size))
        if terms.op == "multiply_nonzero":
            matrices[index].eliminate_zeros()
        nodes[index], nodes[node.args[0]] = node._replace(args=body[picked].args), terms._replace(args=())
        uses[picked] -= 1
        if not uses[picked]:
            nodes[picked] = body[picked]._replace(args=())
    return nodes, matrices


def _times(matrix: Any, values: np.ndarray) -> np.ndarray:
    """SciPy adds each particle's terms in order, so its bits do not depend on the others."""
    found = (matrix @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
    return np.asarray(found if len(found) > 1 else found[0])


def run(
    instructions: list[Instruction], values: list[Any], shape: tuple[int, ...], generators: Any, going: Any = None
) -> None:
    """Fills in `values`, which holds the leaves'. In a loop that may stop, `going` marks the particles still in it."""
    for result, function, args, freed, spare, draws, axis in instructions:
        if type(function) is _LoopBody:
            first = [values[index] for index in function.loop.first]
            values[result] = _run_loop(function, first, 0, values, shape, generators, going)
            del first
        elif draws:
            values[result] = sample(
                function, generators, [np.broadcast_to(values[k], axis + shape) for k in args], going
            )
        elif spare is not None and values[spare].shape == axis + shape:
            values[result] = function(*[values[arg] for arg in args], out=values[spare])
        else:
            values[result] = function(*[values[arg] for arg in args])
        for index in freed:
            values[index] = None


def _run_loop(
    body: _LoopBody, carry: list[Any], start: int, values: list[Any], shape: Any, generators: Any, going: Any
) -> list[Any]:
    """The carry after the rounds from `start` on."""
    loop, some_stopped = body.loop, False
    for k in range(start, loop.rounds):
        if loop.stops:
            going = np.broadcast_to(~carry[0] if going is None else going & ~carry[0], shape)
            if not (count := np.count_nonzero(going)):
                break
            some_stopped = count < going.size
            if 2 * count <= going.size >= _LEAST_NARROWED and 2 * (most := going.sum(axis=1).max()) <= shape[1]:
                return _run_narrowed(body, carry, k, values, int(most), generators, going)
        values[loop.counter] = body.dtype.type(k)
        for index, value in zip(loop.carried, carry, strict=True):
            values[index] = value
        run(body.instructions, values, shape, generators, going)
        moved = [values[index] for index in loop.following]
        carry = [np.where(going, *pair) for pair in zip(moved, carry, strict=True)] if some_stopped else moved
    return carry


def _run_narrowed(
    body: _LoopBody, carry: list[Any], start: int, values: list[Any], count: int, generators: Any, going: np.ndarray
) -> list[Any]:
    """Goes on with `count` particles of each filter. Those that are going keep their order, and so their draws."""
    kept = np.argsort(~going, axis=1, kind="stable")[:, :count] + np.arange(0, going.size, going.shape[1])[:, None]

    def flat(value: Any) -> np.ndarray:
        return np.broadcast_to(value, value.shape[:-2] + going.shape).reshape(*value.shape[:-2], -1)

    def narrowed(value: Any) -> Any:
        return value if value.shape[-1:] in ((), (1,)) else flat(value).take(kept, axis=-1)

    few: list[Any] = [None] * len(values)
    for index in body.reads:
        few[index] = narrowed(values[index])
    ends = _run_loop(body, list(map(narrowed, carry)), start, few, kept.shape, generators, narrowed(going))
    wholes = [flat(value).copy() for value in carry]
    for whole, end in zip(wholes, ends, strict=True):
        whole[..., kept] = end
    return [whole.reshape(whole.shape[:-1] + going.shape) for whole in wholes]


def sample(sampler: Callable[..., Any], generators: Any, arguments: list[np.ndarray], going: Any) -> np.ndarray:
    """A particle that has left a loop draws no more, so a filter's stream does not depend on how long others go on."""
    by_filter = zip(generators, *(each.swapaxes(0, -2) for each in arguments), strict=True)
    if going is None:
        drawn = [sampler(*own) for own in by_filter]
    else:
        drawn = [_sample_some(sampler, some, *own) for some, own in zip(going, by_filter, strict=True)]
    return drawn[0][..., None, :] if len(drawn) == 1 else np.stack(drawn, axis=-2)


def _sample_some(sampler: Callable[..., Any], going: np.ndarray, generator: Any, *arguments: np.ndarray) -> np.ndarray:
    if going.all():
        return sampler(generator, *arguments)
    some = sampler(generator, *(each[..., going] for each in arguments))
    drawn = np.zeros(arguments[0].shape, some.dtype)
    drawn[..., going] = some
    return drawn


def peak_values(nodes: Sequence[Node], kept: Sequence[int], own: bool = False) -> int:
    """The most values that evaluating the nodes holds at once, for a particle or a step. `own` counts no leaves."""
    # A matrix's entries are views of it, so it is counted as held to the end. Working it out takes a few copies.
    sizes = [node.size * (node.op not in ("element", "numbers") and bool(node.args or not own)) for node in nodes]
    for index, node in enumerate(nodes):
        if node.op == "loop" and node.detail:  # those that are still going are picked out, and put back
            for carried in loop_at(nodes, index).carried:
                sizes[carried] += 1 + sizes[carried]
    held = peak = 0
    for node, size, freed in zip(nodes, sizes, last_uses(nodes, kept), strict=True):
        entries = len(node.args) * (node.op in MATRIX_OPERATIONS)
        held += size + entries
        peak = max(peak, held + 3 * (entries + size - bool(size)))
        held -= sum(sizes[index] for index in freed)
    return peak

"""The stages that move a particle: `initial`, `renew` and `transition`, with or without a proposal."""

import math
from typing import Any

import numpy as np

from cupf.distributions import _draws as draws
from cupf.distributions._algebra import every, total
from cupf.distributions._base import is_present
from cupf.errors import ModelError, NoDensity
from cupf.ir.graph import BOOLEAN, Node
from cupf.ir.lowering import needed
from cupf.ir.program import run_hoisted
from cupf.layout import Layout
from cupf.symbolic.context import active
from cupf.symbolic.symbols import Symbol, literal
from cupf.symbolic.ufuncs import where
from cupf.tracer.recorder import Recorder, write
from cupf.tracer.returned import MAX_STATES, Returned, positions_of, shaped, too_many
from cupf.tracer.step import feed

_ANY_GAP = 0.739  # at which a scale that depends on the gap is tried


def initial(recorder: Recorder) -> None:
    with recorder.stage("initial") as draft:
        # The moving attributes are counted from the end, since the size of the model's state is not known yet.
        held = recorder.state(-recorder.appended, recorder.appended)
        unconstrained = _started(recorder, held)
        recorder.show_attributes(unconstrained)
        with recorder.blaming("initial"):
            result = recorder.returned("initial")
            if result.layout.size > MAX_STATES:
                raise ModelError(too_many(result.layout.size))
            values = result.drawn()
            write(draft, values + unconstrained)
        recorder.layout = result.layout
        recorder.flags = [position for position, value in enumerate(values) if value.node.kind == BOOLEAN]


def _pseudo_attributes(recorder: Recorder, suffix: str) -> list[Symbol]:
    return [value for name, shape, _ in recorder.moving for value in recorder.varied(f"{name} {suffix}", shape).flat]


def _started(recorder: Recorder, held: list[Symbol]) -> list[Symbol]:
    if not held:
        return []
    keep = recorder.varied("keep swarm", ()).item()
    starts = zip(held, _pseudo_attributes(recorder, "centre"), _pseudo_attributes(recorder, "sd"), strict=True)
    return [draws.normal(where(keep, value, centre), sd) for value, centre, sd in starts]


def renew(recorder: Recorder) -> None:
    """Traced last, since it depends on which attributes the other stages read."""
    read = recorder.attributes_read["transition"] | recorder.attributes_read["observation"]
    with recorder.stage("renew") as draft:
        state = recorder.state()
        for position in accumulators(recorder):
            write(draft, [where(feed("first"), state[position], 0)], position)
        start = recorder.layout.size
        for name, shape, _ in recorder.moving:
            if name in read:
                moves = zip(
                    recorder.state(start, math.prod(shape)), recorder.varied(f"{name} sd", shape).flat, strict=True
                )
                write(draft, [draws.normal(value, sd) for value, sd in moves], start)
            start += math.prod(shape)


def accumulators(recorder: Recorder) -> tuple[int, ...]:
    return positions_of(recorder.layout, recorder.model.accumulators, "accumulators")


def transition(recorder: Recorder) -> None:
    with recorder.stage("transition") as draft:
        recorder.show_attributes()
        with recorder.blaming("transition"):
            write(draft, recorder.returned("transition", recorder.x()).as_state(recorder.layout).drawn())


def guided_transition(recorder: Recorder, layout: Layout, positions: list[int]) -> None:
    """The proposal sees y in `layout`, and its values lie at `positions` in a row."""
    with recorder.stage("transition") as draft:
        recorder.show_attributes()
        y = [feed("y", None, position) for position in positions]
        complete = every(map(is_present, y))
        with recorder.blaming("proposal"):
            proposal = _with_density(recorder, "proposal", recorder.x(), shaped(layout, y))
            proposed = proposal.drawn()
            terms = [-term for term in proposal.log_terms(proposed)]
        # A particle takes one of the two draws, so they can share their normals and uniforms.
        taken = dict(draft.graph.draws)
        draft.graph.draws.update(normal=0, uniform=0)
        with recorder.blaming("transition"):
            prior = _with_density(recorder, "transition", recorder.x())
            write(draft, [where(complete, *pair) for pair in zip(proposed, prior.drawn(), strict=True)])
            draft.weight = where(complete, total(terms + prior.log_terms(proposed)), 0).index
        draft.graph.draws.update({kind: max(count, draft.graph.draws[kind]) for kind, count in taken.items()})


def transition_density(recorder: Recorder) -> None:
    """Of a particle that holds two states, the one before and the one after."""
    with recorder.stage("transition") as draft:
        recorder.show_attributes()
        before, after = recorder.state(), recorder.state(recorder.layout.size)
        for position in accumulators(recorder):
            before[position] = literal(0)
            active().flags.add(before[position].index)
        with recorder.blaming("transition"):
            prior = _with_density(recorder, "transition", shaped(recorder.layout, before))
            draft.weight = total(prior.log_terms(after)).index


def _with_density(recorder: Recorder, method: str, *arguments: Any) -> Returned:
    def refusal(fault: str) -> NoDensity:
        return NoDensity(f"A proposal and backward smoothing need the density of `{method}`, but it {fault}.")

    if recorder.max_dt is not None and method == "transition":
        raise refusal("is cut into substeps. Remove max_dt, or do without them")
    before = dict(active().draws)
    result = recorder.returned(method, *arguments).as_state(recorder.layout)
    if not result.is_distribution or active().draws != before:
        raise refusal("returns values or draws from step.rng. Return a distribution, or a dict of them")
    if any(_is_zero(spread) for part in result.parts for spread in part._spreads()):
        raise refusal("has a scale of zero or a singular covariance. Give every value of the state some noise")
    return result


def _is_zero(value: Symbol) -> bool:
    """As far as can be told while tracing: from constants and the gap, or from a factor of zero."""
    node, nodes = value.node, value.graph.nodes
    if value.known is not None:
        return value.known == 0
    if node.op in ("multiply", "sqrt") and any(_is_zero(Symbol(value.graph, arg)) for arg in node.args):
        return True
    if not value.hoisted:
        return False
    places = {index: place for place, index in enumerate(needed(nodes, [value.index]))}
    own = [nodes[index]._replace(args=tuple(places[arg] for arg in nodes[index].args)) for index in places]

    def leaf(node: Node) -> Any:
        return np.float64(_ANY_GAP if node.op == "feed" and node.detail.kind == "dt" else np.nan)

    unknown = any(not each.args and each.op not in ("literal", "constant") and np.isnan(leaf(each)) for each in own)
    return not unknown and run_hoisted(own, [len(own) - 1], leaf, value.graph.tables.joined())[0] == 0

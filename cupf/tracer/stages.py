"""Records each stage of a Program from the model's methods."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cupf.distributions._algebra import every, to_real, total
from cupf.distributions._base import Distribution, is_present
from cupf.errors import ModelError, NoDensity
from cupf.ir.arrays import is_wide
from cupf.ir.graph import BOOLEAN, Node, needed
from cupf.ir.interpreter import value_of
from cupf.layout import Layout
from cupf.symbolic.arrays import array_of, symbols_of
from cupf.symbolic.context import active
from cupf.symbolic.symbols import Symbol, lift, literal, operate
from cupf.symbolic.ufuncs import where
from cupf.symbolic.wide import each
from cupf.tracer.readings import readings
from cupf.tracer.recorder import Recorder, write
from cupf.tracer.returned import MAX_OBSERVED, MAX_STATES, Returned, matched, positions_of, shaped
from cupf.tracer.step import observed, step_input

_ANY_GAP = 0.739  # at which a scale that depends on the gap is tried


def initial(recorder: Recorder) -> None:
    with recorder.stage("initial") as stage, recorder.blaming("initial"):
        result = recorder.returned("initial").at_most(MAX_STATES)
        values = result.drawn()
        write(stage, result.layout, values)
        recorder.layout = result.layout
        recorder.flags = [position for position, value in enumerate(values) if value.kind == BOOLEAN]


def begin_step(recorder: Recorder) -> None:
    """Zeroes the accumulators, except before the first observation and between two at one time."""
    with recorder.stage("begin_step") as stage:
        layout, state, zeroed = recorder.layout, recorder.state(), np.zeros(recorder.layout.size, bool)
        zeroed[list(_accumulators(recorder))] = True
        for shape, part in zip(layout.shapes, layout.slices, strict=True):
            if is_wide(*shape) and zeroed[part].any():
                values = each(where, np.logical_or(step_input("keeps"), ~zeroed[part]), state[part], 0)
                write(stage, Layout((shape,)), list(values), part.start)
            else:
                for position in (part.start + np.flatnonzero(zeroed[part])).tolist():
                    stage.writes[position] = where(step_input("keeps"), state[position], 0).index


def _accumulators(recorder: Recorder) -> tuple[int, ...]:
    return positions_of(recorder.layout, recorder.model.accumulators, "accumulators")


def transition(recorder: Recorder) -> None:
    with recorder.stage("transition") as stage, recorder.blaming("transition"):
        result = recorder.returned("transition", recorder.x()).as_state(recorder.layout)
        write(stage, recorder.layout, result.drawn())


def guided_transition(recorder: Recorder, layout: Layout, positions: list[int]) -> None:
    """The proposal sees y in `layout`, and its values lie at `positions` in a row."""
    with recorder.stage("transition") as stage:
        y = observed(layout, positions)
        complete = _all(is_present, y)
        with recorder.blaming("proposal"):
            proposal = _with_density(recorder, "proposal", recorder.x(), shaped(layout, y))
            proposed = proposal.drawn()
            terms = [-term for term in proposal.log_terms(proposed)]
        if (trace := active()).unfinished is not None:
            trace.unfinished = where(complete, Symbol(trace, trace.unfinished), 0).index
        # A particle takes one of the two draws, so they can share their normals and uniforms.
        taken = stage.draws.copy()
        stage.draws["normal"] = stage.draws["uniform"] = 0
        with recorder.blaming("transition"):
            prior = _with_density(recorder, "transition", recorder.x())
            drawn, parts = prior.drawn(), recorder.layout.slices
            values = [x for part in parts for x in each(where, complete, proposed[part], drawn[part])]
            write(stage, recorder.layout, values)
            stage.weight = where(complete, total(terms + prior.log_terms(proposed)), 0).index
        stage.draws |= taken  # the larger of each count


def transition_density(recorder: Recorder) -> None:
    """Of a particle that holds two states, the one before and the one after."""
    with recorder.stage("transition") as stage:
        before, after = recorder.state(), recorder.state(recorder.layout.size)
        for position in _accumulators(recorder):
            before[position] = literal(0)
            active().flags.add(before[position].index)
        with recorder.blaming("transition"):
            prior = _with_density(recorder, "transition", shaped(recorder.layout, before))
            stage.weight = total(prior.log_terms(after)).index


def _with_density(recorder: Recorder, method: str, *arguments: Any) -> Returned:
    def refusal(fault: str) -> NoDensity:
        return NoDensity(f"A proposal and backward smoothing need the density of `{method}`, but it {fault}.")

    if recorder.max_dt is not None and method == "transition":
        raise refusal("is cut into substeps. Remove max_dt, or do without them")
    before = active().draws.copy()
    result = recorder.returned(method, *arguments).as_state(recorder.layout)
    if not result.is_distribution or active().draws != before:
        raise refusal("returns values or draws from step.rng. Return a distribution, or a dict of them")
    if any(_is_zero(scale) for part in result.parts for scale in part._scales()):
        raise refusal("has a scale of zero or a singular covariance. Give every value of the state some noise")
    return result


def _is_zero(value: Symbol) -> bool:
    """As far as can be told while tracing: from constants and the gap, or from a factor of zero."""
    node, nodes = value.node, value.graph.nodes
    if value.known is not None:
        return value.known == 0
    if node.op in ("multiply", "sqrt", "join", "fill") and any(_is_zero(Symbol(value.graph, arg)) for arg in node.args):
        return True
    if not value.hoisted:
        return False

    def leaf(node: Node) -> Any:
        return np.float64(_ANY_GAP if node.op == "step_input" and node.detail.kind == "dt" else np.nan)

    leaves = [nodes[index] for index in needed(nodes, [value.index]) if not nodes[index].args]
    unknown = any(node.op in ("step_input", "varied") and np.isnan(leaf(node)) for node in leaves)
    return not unknown and bool((value_of(value.graph, value.index, leaf) == 0).any())


def _latest(recorder: Recorder, *methods: str) -> list[str]:
    """Those of `methods` that the most derived class with any of them defines: a subclass's choice stands."""
    for owner in (recorder.model, *type(recorder.model).__mro__):
        if found := [method for method in methods if method in vars(owner) and recorder.defines(method)]:
            return found
    return [methods[0]]


def weigh(recorder: Recorder, given: Layout) -> tuple[Layout, list[int]]:
    """Returns the layout in which the model sees y, and where each of its values lies in a row."""
    methods = _latest(recorder, "observation", "log_density")
    if len(methods) > 1:
        raise ModelError(
            f"{type(recorder.model).__name__} defines both `observation` and `log_density`. Keep one; beside "
            "`log_density`, name the method that simulates `sample_observation`."
        )
    if methods == ["observation"]:
        return _weigh_by_distribution(recorder, given)
    # Only its code can tell how `log_density` reads y. The second pass reads it as the first did.
    settled = recorder.earlier and recorder.earlier.observed
    errors = []
    for layout in [settled] if settled else readings(recorder, given):
        try:
            return _weigh_by_log_density(recorder, layout)
        except ModelError as error:
            errors.append((layout != given, error))
    raise min(errors, key=lambda pair: pair[0])[1]


def _any_present(y: list[Symbol]) -> Symbol:
    return ~_all(lambda value: ~is_present(value), y)


def _all(test: Callable[[Symbol], Symbol], y: list[Symbol]) -> Symbol:
    return lift(np.all(each(test, array_of(y, (len(y),))))) if is_wide(len(y)) else every(map(test, y))


def _distributions(recorder: Recorder) -> Returned:
    result = recorder.returned("observation", recorder.x())
    if not result.is_distribution:
        raise ModelError(
            "`observation` must return a distribution, such as Normal(x, sd), or a dict of them. To give a "
            "log-density yourself, define log_density(self, y, x, step) instead."
        )
    return result.at_most(MAX_OBSERVED)


def _weigh_by_distribution(recorder: Recorder, given: Layout) -> tuple[Layout, list[int]]:
    with recorder.stage("observation") as stage, recorder.blaming("observation"):
        result = _distributions(recorder)
        positions = matched(result.layout, given)
        y = observed(result.layout, positions)
        stage.weight = total(result.log_terms(y)).index
        stage.observed = _any_present([y[k] for k in np.argsort(positions)]).index
    return result.layout, positions


def _weigh_by_log_density(recorder: Recorder, layout: Layout) -> tuple[Layout, list[int]]:
    if layout.size > MAX_OBSERVED:
        raise ModelError(f"Each step of y has {layout.size:,} values, but may have {MAX_OBSERVED:,}. Time comes first.")
    with recorder.stage("observation") as stage:
        y = observed(layout)
        with recorder.blaming("log_density"):
            weight = _one_number(recorder.call("log_density", shaped(layout, y), recorder.x()))
            stage.weight, stage.observed = where(_any_present(y), weight, 0).index, _any_present(y).index
    return layout, list(range(layout.size))


def _one_number(result: Any) -> Symbol:
    if isinstance(result, Distribution):
        raise ModelError("`log_density` returned a distribution. Return its .log_density(y), or define `observation`.")
    values = symbols_of(result)
    if values.size != 1:
        raise ModelError(f"`log_density` returned shape {values.shape}, but must return one number. Use np.sum.")
    return to_real(values.item())


def draw_observation(recorder: Recorder) -> Layout:
    """Draws an observation into the values that follow the model's state."""
    methods = _latest(recorder, "observation", "sample_observation", "log_density")
    method = "observation" if "observation" in methods and "sample_observation" not in methods else "sample_observation"
    with recorder.stage("observation") as stage:
        with recorder.blaming(method):
            result = _distributions(recorder) if method == "observation" else recorder.returned(method, recorder.x())
            write(stage, result.layout, result.at_most(MAX_OBSERVED).drawn(), recorder.layout.size)
        # This is always true. It reads `t` so that it has a value for each step.
        stage.observed = (~operate("isnan", step_input("t"))).index
    return result.layout

"""Calls a model's methods with symbols, and makes a Program: to filter, to simulate, or for a transition's density."""

from collections.abc import Callable
from typing import Any

from cupf.errors import ModelError
from cupf.ir.graph import StageGraph
from cupf.ir.program import STAGES, Program, Signature
from cupf.symbolic import messages
from cupf.tracer import stages
from cupf.tracer.attributes import fingerprints, warn_of_misspelt_settings
from cupf.tracer.recorder import Recorder
from cupf.tracer.returned import positions_of


def trace_filter(model: Any, signature: Signature) -> Program:
    def record(recorder: Recorder) -> None:
        assert signature.observed is not None
        stages.initial(recorder)
        if recorder.defines("proposal"):
            recorder.observed, positions = stages.weigh(recorder, signature.observed)
            stages.guided_transition(recorder, recorder.observed, positions)
        else:
            stages.transition(recorder)
            recorder.observed, _ = stages.weigh(recorder, signature.observed)
        stages.begin_step(recorder)

    recorder = _recorded_twice(record, model, signature)
    for name, *_ in signature.varied:
        if not any(name in graph.attributes for graph in recorder.graphs.values()):
            raise ModelError(
                f"The methods of {type(model).__name__} never read {name!r}, so varying or fitting it would change "
                "nothing. If it only goes into another attribute, make that one a property."
            )
    warn_of_misspelt_settings(model)
    return _program(recorder)


def trace_simulation(model: Any, signature: Signature) -> Program:
    """A particle holds the state and then the observation that is drawn from it. Any proposal is ignored."""

    def record(recorder: Recorder) -> None:
        stages.initial(recorder)
        stages.transition(recorder)
        recorder.observed = stages.draw_observation(recorder)
        stages.begin_step(recorder)

    recorder = _recorded_twice(record, model, signature)
    assert recorder.observed is not None
    return _program(recorder, n_appended=recorder.observed.size)


def trace_transition_density(model: Any, signature: Signature) -> Program:
    """A particle holds two states, and `transition` weighs it by the density of the second, given the first.

    The other stages do nothing. Raises NoDensity where there is none.
    """

    def record(recorder: Recorder) -> None:
        stages.initial(recorder)
        stages.transition_density(recorder)

    recorder = _recorded_twice(record, model, signature)
    del recorder.graphs["initial"]  # it was traced only for the layout of the state
    return _program(recorder, n_appended=recorder.layout.size)


def _recorded_twice(record: Callable[[Recorder], None], model: Any, signature: Signature) -> Recorder:
    """The second pass shows whatever the first froze: a draw from elsewhere, or a value kept between calls."""
    first = Recorder(model, signature, None)
    record(first)
    second, before = Recorder(model, signature, first), fingerprints(first.model)
    record(second)
    if changed := [name for name, after in fingerprints(first.model).items() if after != before.get(name)]:
        raise ModelError(f"In {type(model).__name__}: {messages.CHANGING.format(name=changed[0])}")
    for name, graph in first.graphs.items():
        if (graph.writes, graph.weight) != (second.graphs[name].writes, second.graphs[name].weight):
            raise ModelError(f"In {type(model).__name__}.{name}: {messages.NOT_REPEATABLE}")
    return first


def _program(recorder: Recorder, n_appended: int = 0) -> Program:
    n_states = recorder.layout.size + n_appended
    return Program(
        signature=recorder.signature,
        graphs={name: recorder.graphs.get(name, StageGraph()) for name in STAGES},
        tables=recorder.tables.joined(),
        layout=recorder.layout,
        n_states=n_states,
        observed=recorder.observed,
        summarised=range(n_states),
        angles=positions_of(recorder.layout, recorder.model.angles, "angles"),
        max_dt=recorder.max_dt,
        reads_dt=recorder.reads.dt,
        inputs_read=frozenset(recorder.reads.inputs),
    )

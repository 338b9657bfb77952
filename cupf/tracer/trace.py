"""From a model to a Program: for filtering, for simulating, or for the density of its transition."""

from collections.abc import Callable
from typing import Any

from cupf.errors import ModelError
from cupf.ir.lowering import lower
from cupf.ir.program import Program
from cupf.symbolic import messages
from cupf.tracer import observing
from cupf.tracer import stages as moves
from cupf.tracer.attributes import attribute_shape, parameters, snapshot, warn_of_misspelt_settings
from cupf.tracer.derived import with_values
from cupf.tracer.fingerprints import fingerprints
from cupf.tracer.recorder import Recorder
from cupf.tracer.returned import positions_of
from cupf.tracer.signature import Moving, Signature

__all__ = [
    "attribute_shape",
    "parameters",
    "snapshot",
    "trace_filter",
    "trace_simulation",
    "trace_transition_density",
    "with_values",
]

STAGES = ("initial", "renew", "transition", "observation")


def trace_filter(model: Any, signature: Signature, moving: tuple[Moving, ...] = ()) -> Program:
    """With `moving`, each particle also holds those attributes, unconstrained, and they alone are summarised.

    The signature then varies "keep swarm", and for each of them "NAME centre" and "NAME sd".
    """

    def record(recorder: Recorder) -> None:
        assert signature.observed is not None
        moves.initial(recorder)
        if recorder.defines("proposal"):
            recorder.observed, positions = observing.weigh(recorder, signature.observed)
            moves.guided_transition(recorder, recorder.observed, positions)
        else:
            moves.transition(recorder)
            recorder.observed, _ = observing.weigh(recorder, signature.observed)
        moves.renew(recorder)

    recorder = _recorded_twice(record, model, signature, moving)
    read = set().union(*recorder.attributes_read.values())
    for name in (*dict(signature.varied), *(each.name for each in moving)):
        if name not in read and hasattr(model, name):
            raise ModelError(
                f"The methods of {type(model).__name__} never read {name!r}, so varying or fitting it would change "
                "nothing. If it only goes into another attribute, make that one a property."
            )
    warn_of_misspelt_settings(model)
    return _program(recorder)


def trace_simulation(model: Any, signature: Signature) -> Program:
    """A particle holds the state and then the observation that is drawn from it. Any proposal is ignored."""

    def record(recorder: Recorder) -> None:
        moves.initial(recorder)
        moves.transition(recorder)
        recorder.observed = observing.sample(recorder)
        moves.renew(recorder)

    recorder = _recorded_twice(record, model, signature)
    assert recorder.observed is not None
    recorder.appended, initial = recorder.observed.size, recorder.drafts["initial"]
    zero = initial.graph.literal(0)
    initial.writes.update({recorder.layout.size + position: zero for position in range(recorder.appended)})
    return _program(recorder)


def trace_transition_density(model: Any, signature: Signature) -> Program:
    """A particle holds two states, and `transition` weighs it by the density of the second, given the first.

    The other stages do nothing. Raises NoDensity where there is none.
    """

    def record(recorder: Recorder) -> None:
        moves.initial(recorder)
        moves.transition_density(recorder)

    recorder = _recorded_twice(record, model, signature)
    recorder.appended, recorder.earlier = recorder.layout.size, None
    for name in ("initial", "renew", "observation"):
        with recorder.stage(name):
            pass
    return _program(recorder)


def _recorded_twice(
    record: Callable[[Recorder], None], model: Any, signature: Signature, moving: tuple[Moving, ...] = ()
) -> Recorder:
    """The second pass shows whatever the first froze: a draw from elsewhere, or a value kept between calls."""
    first = Recorder(model, signature, moving, None)
    record(first)
    second, before = Recorder(model, signature, moving, first), fingerprints(first.model)
    record(second)
    if changed := [name for name, after in fingerprints(first.model).items() if after != before.get(name)]:
        raise ModelError(f"In {type(model).__name__}: {messages.CHANGING.format(name=changed[0])}")
    for name, draft in first.drafts.items():
        if (draft.writes, draft.weight) != (second.drafts[name].writes, second.drafts[name].weight):
            raise ModelError(f"In {type(model).__name__}.{name}: {messages.NOT_REPEATABLE}")
    if "observation" in first.drafts:  # else not all that is read is known
        first.reads.check_spelling(dict(signature.inputs))
    return first


def _program(recorder: Recorder) -> Program:
    layout, n_states = recorder.layout, recorder.layout.size + recorder.appended
    stages, recipe = lower({name: recorder.drafts[name] for name in STAGES}, n_states)
    angles = positions_of(layout, recorder.model.angles, "angles")
    return Program(
        layout=layout,
        n_states=n_states,
        observed=recorder.observed,
        stages=stages,
        recipe=tuple(recipe.nodes),
        slots=recipe.slots(),
        n_narrow=sum(recipe.narrow.values()),
        tables=recorder.tables.joined(),
        summarised=range(layout.size if recorder.moving else 0, n_states),
        angles=() if recorder.moving else angles,
        max_dt=recorder.max_dt,
        reads_dt=recorder.reads.dt,
        inputs_read=frozenset(recorder.reads.inputs),
    )

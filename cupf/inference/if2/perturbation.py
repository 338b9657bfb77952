"""IF2 as a rewrite of a Program: every particle carries its own parameters, which take a random walk.

They are appended to the state, unconstrained. They take a step before `initial`, and another at every observation,
unless only `initial` reads them (Ionides, Nguyen, Atchadé, Stoev and King 2015).
"""

import enum
from dataclasses import replace

from cupf.distributions import _draws as draws
from cupf.ir.graph import FILTER, PARTICLE, Tables
from cupf.ir.program import Program
from cupf.ir.rewrite import copy_stage
from cupf.symbolic.context import Trace, recording
from cupf.symbolic.symbols import Symbol, leaf
from cupf.symbolic.ufuncs import where


class Control(enum.Enum):
    """What the rewritten Program varies between its filters, beside the model's own attributes."""

    KEEP = enum.auto()  # (S,): 1 if the walk goes on from the particles' parameters, 0 if it starts from the centre
    CENTRE = enum.auto()  # (S, d)
    SD = enum.auto()  # (S, d) of a step


def perturbed(program: Program) -> Program:
    """The parameters are the attributes that `program` was traced with for each particle. They alone are summarised."""
    own = [each for each in program.signature.varied if each.level == PARTICLE]
    parameters = [node for each in own for node in each.leaves()]
    first, graphs = program.n_states, {}
    moving = moves_at_each_step(program)
    for name, stage in program.graphs.items():
        with recording(Trace(Tables())) as graph:
            held = [leaf("state", PARTICLE, first + k) for k in range(len(parameters))]
            values = _started(held) if name == "initial" else held
            graphs[name] = copy_stage(
                stage, graph, {node: value.index for node, value in zip(parameters, values, strict=True)}
            )
            if name == "begin_step":
                values = [draws.normal(x, _control(Control.SD, k)) if moving[k] else x for k, x in enumerate(held)]
            graphs[name].writes.update({first + k: value.index for k, value in enumerate(values)})
    n_states = first + len(parameters)
    return replace(program, graphs=graphs, n_states=n_states, summarised=range(first, n_states), angles=())


def moves_at_each_step(program: Program) -> list[bool]:
    """For each parameter of a Program that is yet to be rewritten: whether more than `initial` reads it."""
    read_later = program.graphs["transition"].attributes | program.graphs["observation"].attributes
    own = [each for each in program.signature.varied if each.level == PARTICLE]
    return [each.name in read_later for each in own for _ in each.leaves()]


def _started(held: list[Symbol]) -> list[Symbol]:
    keep = _control(Control.KEEP, 0)
    centres, sds = ([_control(control, k) for k in range(len(held))] for control in (Control.CENTRE, Control.SD))
    return [draws.normal(where(keep, x, centre), sd) for x, centre, sd in zip(held, centres, sds, strict=True)]


def _control(control: Control, position: int) -> Symbol:
    return leaf("varied", FILTER, (control, position))

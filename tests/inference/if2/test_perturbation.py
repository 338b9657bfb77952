"""IF2's rewrite of a Program, one stage at a time, with given normals."""

import numpy as np
import pytest
from scipy import stats
from support.models import Walk
from support.programs import run_stage

from cupf.distributions import Poisson
from cupf.inference.if2.perturbation import Control, perturbed
from cupf.ir.graph import DOUBLE, PARTICLE
from cupf.ir.program import Signature, Varied
from cupf.layout import Layout
from cupf.tracer import trace_filter

# `spread` is read by `initial` alone, and `sigma` is the exponential of what the particle holds.
FITTED = Varied("spread", (), PARTICLE), Varied("sigma", (), PARTICLE, np.exp)
STATE = [[4], [5], [6]]


def rewritten(model, *varied):
    return perturbed(trace_filter(model, Signature(Layout(((),)), varied=varied)))


def run(name, noise, keep=True, **keywords):
    varied = {"rho": 0.25, Control.KEEP: keep, Control.CENTRE: [10, 0], Control.SD: [2, 0.5]}
    return run_stage(rewritten(Walk(), Varied("rho", ()), *FITTED), name, STATE, varied=varied, noise=noise, **keywords)


@pytest.mark.parametrize(("keep", "expected"), [(True, [7 * 3, 7, 7]), (False, [12 * 3, 12, 1])])
def test_the_parameters_take_a_step_before_initial_reads_them(keep, expected):
    assert run("initial", [[1], [2], [3]], keep)[0].ravel().tolist() == expected


def test_only_those_that_are_read_later_move_at_each_step():
    assert run("begin_step", [[2]])[0].ravel().tolist() == [4, 5, 7]


def test_the_model_reads_each_particles_own_and_leaves_them_alone():
    assert run("transition", [[2]])[0].ravel() == pytest.approx([0.25 * 4 + 2 * np.e**6, 5, 6])
    moved, weight = run("observation", None, y=[3.0])
    assert moved.tolist() == STATE and weight == pytest.approx(stats.norm.logpdf(3, 4, 0.8))


def test_the_parameters_alone_are_summarised_and_the_first_program_is_unchanged():
    program = trace_filter(Walk(), Signature(Layout(((),)), varied=FITTED))
    before = repr(program.graphs)
    assert perturbed(program).features == ((None, 1), (None, 2))
    assert (program.n_states, repr(program.graphs)) == (1, before)


def test_a_density_that_needs_float64_keeps_it():
    class Counted(Walk):
        def observation(self, x, step):
            return Poisson(self.sigma)

    body = rewritten(Counted(), FITTED[1]).stages["observation"].body
    assert [node.kind for node in body if node.op == "log"] == [DOUBLE]

"""The filter's kernels compile with no GPU, for the oldest and newest cards, and their launches cover the work."""

import itertools

import numpy as np
import pytest
from support.compilers import ARCHITECTURES, nvrtc
from support.kalman import random_system
from support.models import GuidedWalk, Outbreak, Walk

from cupf.engines.cuda.tuning import Options, filter_source, plan_filter, plan_teams
from cupf.layout import Layout
from cupf.models import LinearGaussian
from cupf.tracer.signature import Signature
from cupf.tracer.trace import trace_filter

SHARED_BYTES = {"sm_75": 64 * 1024, "sm_90": 227 * 1024}
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def traced(model, observed=(), inputs=()):
    return trace_filter(model, Signature(Layout((observed,)), inputs))


def linear(states):
    return traced(LinearGaussian(**random_system(0, states, 2)), (2,))


# Between them: both kernels, both dtypes, each scheme, each switch, and one, two and four particles a thread.
KERNELS = {
    "smallest": (lambda: traced(Walk()), 1, Options(FLOAT32, "systematic", 0, False, False)),
    "widest block": (lambda: linear(4), 4096, Options(FLOAT32, "residual", 2, True, True)),
    "resident advance": (lambda: linear(6), 500, Options(FLOAT64, "multinomial", 0, False, False, advance=True)),
    "tiled": (lambda: traced(GuidedWalk()), 50_000, Options(FLOAT32, "stratified", 3, True, True)),
    "nested advance": (lambda: traced(Walk()), 2**21, Options(FLOAT64, "residual", 0, False, False, advance=True)),
    "samplers": (
        lambda: traced(Outbreak(), (), (("people", ()),)),
        2**19,
        Options(FLOAT32, "systematic", 2, False, False),
    ),
    "many states": (lambda: linear(20), 200, Options(FLOAT64, "systematic", 2, False, False)),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", KERNELS)
def test_the_kernels_compile_and_fit_shared_memory(name, architecture):
    make, n_particles, options = KERNELS[name]
    program = make()
    plan = plan_filter(program, options, n_particles, SHARED_BYTES[architecture])
    log, _ = nvrtc(filter_source(program, options, plan), architecture)
    assert "Compiling entry function 'filter'" in log
    assert plan.shared_bytes <= SHARED_BYTES[architecture]


@pytest.mark.parametrize("n_particles", [1, 33, 1024, 1025, 4097, 2**20, 2**20 + 1, 2**30])
def test_a_plan_covers_every_particle_with_no_empty_part(n_particles):
    plan = plan_filter(linear(4), Options(FLOAT32, "systematic", 2, False, False), n_particles, 2**17)
    tile = plan.threads * plan.items
    assert (plan.tiles - 1) * tile < n_particles <= plan.tiles * tile
    assert (plan.segments - 1) * plan.segment_tiles < plan.tiles <= plan.segments * plan.segment_tiles
    assert max(plan.segments, plan.segment_tiles) <= 1024


def test_teams_never_ask_for_more_blocks_than_can_run_at_once():
    for filters, segments, capacity in itertools.product([1, 7, 600, 10**5], [1, 5, 64, 1024], [1, 40, 528]):
        teams, blocks = plan_teams(filters, segments, capacity, min(capacity, 132))
        assert 1 <= teams <= filters
        assert 1 <= teams * blocks <= capacity


def test_what_a_gpu_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="shared memory.*'var' in place of 'cov'"):
        plan_filter(linear(64), Options(FLOAT64, "systematic", 3, False, False), 5000, SHARED_BYTES["sm_75"])
    with pytest.raises(ValueError, match="at most 268,435,456"):
        plan_filter(linear(40), Options(FLOAT32, "systematic", 0, False, False), 2**28 + 1, SHARED_BYTES["sm_90"])

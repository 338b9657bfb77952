"""What cannot be traced raises ModelError, with the user's line and what to write instead."""

import math
import pickle
import random

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import cupf
from cupf.distributions import MultivariateNormal, NegativeBinomial, Normal
from cupf.errors import ObservationShapeError
from cupf.ir.program import Signature, Varied
from cupf.layout import Layout
from cupf.symbolic import context
from cupf.tracer import trace_filter, trace_simulation
from cupf.tracer.attributes import attribute_shape, snapshot

GLOBAL_TABLE = np.arange(3.0)
GLOBAL_GENERATOR = np.random.default_rng(0)


class Walk(cupf.Model):
    scale = 0.5
    table = np.arange(3.0)
    rng = np.random.default_rng(0)

    def jumps(self):
        return [np.random.poisson(1e-9) for _ in range(2)]  # here

    def initial(self, step):
        return Normal(np.zeros(2), 1)

    def transition(self, x, step):
        return Normal(x, self.scale)

    def observation(self, x, step):
        return Normal(x[0], 1)


def trace(observed=(), varied=(), **members):
    model = type("Changed", (Walk,), members)()
    return trace_filter(model, Signature(Layout((observed,)), (("rain", ()),), tuple(Varied(*each) for each in varied)))


def branches(self, x, step):
    if x[0] > 0:  # here
        return x


def loops(self, x, step):
    while np.any(x > 0):  # here
        x = x - 1


def fills_floats(self, x, step):
    moved = np.zeros(2)
    moved[0] = x[0]  # here


def fills_a_slice(self, x, step):
    moved = np.zeros(2)
    moved[:] = x  # here


def adds_in_place(self, x, step):
    moved = np.zeros(2)
    moved += x  # here


def writes_an_attribute(self, x, step):
    self.table[0] = x[0]  # here


def helper(value):
    return math.sqrt(value)  # here


def draws_in_a_helper(x):
    return x + np.random.default_rng().normal()  # here


def rare_event():
    return GLOBAL_GENERATOR.random() < 1e-9  # here


def catches(self, x, step):
    try:
        return x * math.log(x[0])  # here
    except ValueError:
        return x


def counts_quietly(self, x, step):
    self.scale += 1
    return x + (self.scale > 50)


def keeps_a_value(self, x, step):
    moved = x + getattr(self, "previous", 0)  # here
    self.previous = x
    return moved


def counts_its_calls(self, x, step):
    self.scale += 1.5
    return x * self.scale  # here


IN_FUNCTIONS = [
    (branches, "np.where"),
    (loops, "cupf.loop"),
    (fills_floats, "np.zeros_like"),
    (fills_a_slice, "np.zeros_like"),
    (adds_in_place, r"a = a \+ x"),
    (writes_an_attribute, "np.zeros_like"),
    (lambda self, x, step: helper(x[0]), r"np.exp\(x\) for math.exp"),
    (lambda self, x, step: draws_in_a_helper(x), "step.rng"),
    (lambda self, x, step: x + rare_event(), "step.rng"),
    (lambda self, x, step: x + self.jumps(), "step.rng"),
    (catches, "math.exp"),
    (keeps_a_value, "part of the state"),
    (counts_its_calls, "keep what changes in the state"),
]
IN_ONE_LINE = [
    (lambda self, x, step: x * math.exp(x[0]), r"np.exp\(x\) for math.exp"),
    (lambda self, x, step: x * float(step.t), r"x for float\(x\)"),
    (lambda self, x, step: x * int(x[0]), "np.floor"),
    (lambda self, x, step: x * GLOBAL_TABLE[step.t], "For a covariate"),
    (lambda self, x, step: x * pd.Series(GLOBAL_TABLE)[step.t], "For a covariate"),
    (lambda self, x, step: x * max(x[0], 0), "np.maximum"),
    (lambda self, x, step: x * (0 < x[0] < 1), r"& \| ~"),
    (lambda self, x, step: np.maximum(np.array([x[0], x[1]]), 0), "np.stack"),
    (lambda self, x, step: np.array([x[0], x[1]], float), "np.stack"),
    (lambda self, x, step: [x for _ in range(x[0])], "fixed size"),
    (lambda self, x, step: x * [1, 2][x[0]], "attribute of the model"),
    (lambda self, x, step: x * {0: 1}[x[0]], "attribute of the model"),
    (lambda self, x, step: x * GLOBAL_TABLE[x[0]], "attribute of the model"),
    (lambda self, x, step: x[x > 0], "np.where"),
    (lambda self, x, step: x * self.table[x[0] > 0], "astype"),
    (lambda self, x, step: x + np.random.normal(), "step.rng"),
    (lambda self, x, step: x + np.random.binomial(1, 1e-9), "step.rng"),
    (lambda self, x, step: x + (random.random() < 1e-9), "step.rng"),
    (lambda self, x, step: x + (self.rng.random() < 1e-9), "step.rng"),
    (lambda self, x, step: x + stats.bernoulli.rvs(1e-9), "step.rng"),
    (lambda self, x, step: x + stats.norm.logpdf(x), r"Normal\(m, s\).log_density"),
    (lambda self, x, step: x + special.logsumexp(x), "np.logaddexp.reduce"),
    (lambda self, x, step: np.random.default_rng(0).normal(x[0]), "step.rng"),
    (lambda self, x, step: (x > 0) + (x > 1), "True \\+ True"),
    (lambda self, x, step: x * ((x[0] > 0) - True), "astype"),
    (lambda self, x, step: -(x > 0), "~a"),
    (lambda self, x, step: x > 0 & x, "brackets"),
    (lambda self, x, step: np.sort(x), "numpy.sort does not take traced values"),
    (lambda self, x, step: np.fft.fft(x), "fft does not take traced values"),
    (lambda self, x, step: special.j0(x), "j0 does not take traced values"),
    (lambda self, x, step: special.expit(np.array([x[0], x[1]])), "np.stack"),
    (lambda self, x, step: np.log(x, where=x > 0), "np.where"),
    (lambda self, x, step: np.sqrt(np.array([x[0], 2.0])), "np.stack"),
    (lambda self, x, step: np.linalg.inv(np.array([[x[0], 0], [0, 1]])) @ x, "np.block"),
    (lambda self, x, step: x * x[0][0], "one number, not a vector"),
    (lambda self, x, step: x * 1j, "real number"),
    (lambda self, x, step: x + Normal(0, 1), "step.rng"),
    (lambda self, x, step: self.table @ x, r"\(3,\) and \(2,\)"),
    (lambda self, x, step: x * step.rng.weibull(2), "euler_multinomial"),
    (lambda self, x, step: step.rng.normal(x, size=1), "size"),
    (lambda self, x, step: x * step.inputs["rian"], "'rain'"),
    (lambda self, x, step: x * step.time, "t, dt, inputs and rng"),
    (lambda self, x, step: x * self.scael, "scael"),
    (lambda self, x, step: x[:1], r"shape \(1,\), but `initial` returned shape \(2,\)"),
    (lambda self, x, step: {"a": x}, "keeps its shape and its keys"),
    (lambda self, x, step: np.outer(x, x), "ravel"),
    (lambda self, x, step: [x, 1], "np.hstack"),
    (lambda self, x, step: [Normal(), Normal()], "takes vectors"),
    (lambda self, x, step: None, "return"),
    (lambda self, x, step: Normal(x, np.ones(3)), "broadcast"),
    (lambda self, x, step: MultivariateNormal(x, np.ones(2)), r"Normal\(mean, standard"),
    (lambda self, x, step: MultivariateNormal(x, [[1, 2], [2, 1]]), "smallest eigenvalue is -1"),
    (lambda self, x, step: MultivariateNormal(x, [[1, 0], [0.5, 1]]), "not symmetric"),
]


@pytest.mark.parametrize(("transition", "remedy"), IN_FUNCTIONS + IN_ONE_LINE)
def test_shows_the_line_and_the_remedy(transition, remedy):
    with pytest.raises(cupf.ModelError, match=remedy) as raised:
        trace(transition=transition)
    where, line = str(raised.value).splitlines()[:2]
    assert "Changed.transition" in where and __file__ in where
    if (transition, remedy) in IN_FUNCTIONS:
        assert line.endswith("# here")
    else:
        assert f"line {transition.__code__.co_firstlineno}:" in where


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"initial": None}, r"Define initial\(self, step\)"),
        ({"transition": None}, r"Define transition\(self, x, step\)"),
        ({"observation": None}, "or log_density"),
        ({"observation": lambda self, x, step: x[0]}, "must return a distribution"),
        ({"observation": Walk.observation, "log_density": lambda self, y, x, step: 0}, "defines both"),
        ({"log_density": lambda self, y, x, step: x - y}, "np.sum"),
        ({"transition": lambda self, x: x}, "positional argument"),
        ({"accumulators": ("cases",)}, "'cases', which is not in the state. It has indices from 0 to 1"),
        ({"angles": (2,)}, "angles names 2"),
        ({"angles": (False, True)}, "angles names False"),
        ({"queue": [1] * 9, "transition": lambda self, x, step: x * self.queue.pop()}, "'queue' changes whenever"),
        ({"transition": counts_quietly}, "'scale' changes whenever"),
        ({"transition": lambda self, x, step: x * self.table[self.table], "varied": (("table", (3,)),)}, "positions"),
        ({"observation": lambda self, x, step: stats.norm()}, "cupf.distributions"),
        ({"log_density": lambda self, y, x, step: Normal(x[0], 1)}, r"Return its .log_density\(y\)"),
        ({"log_density": lambda self, y, x, step: Normal(x[0], 1).logpdf(y)}, r"distribution.log_density"),
        ({"observation": lambda self, x, step: NegativeBinomial(x[0], 1)}, "mean=..., size=..."),
        ({"max_dt": 0}, "positive"),
        ({"max_dt": np.nan}, "positive"),
        ({"initial": lambda self, step: {}}, "empty"),
        ({"initial": lambda self, step: {"a": {"b": 1}}}, "another dict"),
        ({"initial": lambda self, step: np.zeros(4097)}, "a state may hold 4,096"),
        ({"initial": lambda self, step: Normal(np.zeros(10**7), 1)}, "at most"),
        ({"observation": lambda self, x, step: Normal(x[0], np.ones(16385))}, "an observation 16,384"),
        ({"varied": (("table", (3,)),)}, "never read 'table'"),
        ({"proposal": lambda self, x, y, step: x}, "density of `proposal`"),
        ({"proposal": lambda self, x, y, step: Normal(x, 1), "max_dt": 0.5}, "substeps"),
        ({"proposal": lambda self, x, y, step: Normal(x, 1), "scale": 0.0}, "scale of zero"),
    ],
)
def test_a_model_that_is_put_together_wrongly(members, message):
    with pytest.raises(cupf.ModelError, match=message):
        trace(**members)


def test_a_dict_state_lists_its_keys():
    members = {"initial": lambda self, step: {"S": 1, "I": 0}, "observation": lambda self, x, step: Normal(x["I"], 1)}
    with pytest.raises(cupf.ModelError, match="'S', 'I'"):
        trace(transition=lambda self, x, step: x, accumulators=("cases",), **members)
    with pytest.raises(cupf.ModelError, match="return every value"):
        trace(transition=lambda self, x, step: {"S": x["S"]}, **members)


def test_booleans_held_as_numbers_are_not_taken_for_positions():
    with pytest.raises(cupf.ModelError, match="cannot select"):
        trace(initial=lambda self, step: [True, False, True], transition=lambda self, x, step: self.table[x])
    with pytest.raises(cupf.ModelError, match="cannot select"):
        model = type("Masked", (Walk,), {"transition": lambda self, x, step: x[step.inputs["seen"]]})()
        trace_filter(model, Signature(Layout(((),)), (("seen", (2,)),)))


def test_an_endless_trace_is_stopped(monkeypatch):
    def endless(self, x, step):
        while True:
            x = np.sin(x)

    monkeypatch.setattr(context, "MAX_OPERATIONS", 1000)
    with pytest.raises(cupf.ModelError, match="at most 1,000 operations"):
        trace(transition=endless)


def test_a_traced_value_is_useless_afterwards():
    kept = []
    trace(transition=lambda self, x, step: kept.append(x[0]) or x)
    with pytest.raises(cupf.ModelError, match="earlier call"):
        kept[0] + 1


def test_simulating_needs_a_way_to_draw():
    model = type("Changed", (Walk,), {"log_density": lambda self, y, x, step: 0.0})()
    with pytest.raises(cupf.ModelError, match="Define sample_observation"):
        trace_simulation(model, Signature(None))


def test_observations_never_broadcast():
    with pytest.raises(ObservationShapeError, match=r"shape \(2,\), but the model observes a number") as raised:
        trace(observed=(2,))
    assert pickle.loads(pickle.dumps(raised.value)).expected == Layout(((),))


def test_attributes_and_models_are_checked():
    with pytest.raises(cupf.ModelError, match="'scale', 'table'") as raised:
        attribute_shape(Walk(), "scael")
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    with pytest.raises(TypeError, match="instance"):
        snapshot(Walk)
    with pytest.raises(TypeError, match="cupf.Model"):
        snapshot(object())

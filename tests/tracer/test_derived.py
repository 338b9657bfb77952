"""An attribute that the constructor worked out from a varied one is never used with its old value."""

import math
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import scipy.linalg
from scipy import stats

import cupf
from cupf.distributions import MultivariateNormal, Normal


class Walk(cupf.Model):
    """Reads `q` itself, and `derived` through `use`."""

    q = 0.5

    def use(self, x):
        return x * self.derived

    def scaled(self, x):
        return x * self.q

    def initial(self, step):
        return Normal(0, np.sum(self.q))

    def transition(self, x, step):
        return self.use(x)

    def observation(self, x, step):
        return Normal(x, 1)


def deriving(derive, use=Walk.use, q=0.5, **options):
    @dataclass(**options)
    class Deriving(Walk):
        q: float
        derived: object = field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "derived", derive(self))

    Deriving.use = use
    return Deriving(q)


class FromArgument(Walk):
    def __init__(self, q, gap):
        if not 0 < q < 1:
            raise ValueError(q)
        self.q, self.derived = q, math.exp(-q * gap)


class WithoutArguments(Walk):
    def __init__(self):
        self.q = 0.5
        self.derived = self.q**2


def called(self, x):
    return self.derived(x)


STALE = {
    "square": deriving(lambda self: self.q**2),
    "frozen": deriving(lambda self: self.q**2, frozen=True, slots=True),
    "copy": deriving(lambda self: self.q, lambda self, x: x + np.sqrt(self.derived)),
    "from zero": deriving(lambda self: self.q**2, q=0.0),
    "integer": deriving(lambda self: len(np.zeros(self.q)), q=3),
    "rounded": deriving(lambda self: round(self.q), lambda self, x: sum(x for _ in range(self.derived)), q=12.1),
    "branch": deriving(lambda self: self.q >= 0.5, lambda self, x: x if self.derived else -x),
    "matrix": deriving(lambda self: scipy.linalg.expm([[self.q]]), lambda self, x: MultivariateNormal(x, self.derived)),
    "product": deriving(lambda self: np.eye(2) * self.q, lambda self, x: (self.derived @ np.stack([x, x]))[0]),
    "normalised": deriving(lambda self: self.q / self.q.sum(), lambda self, x: self.derived[x], q=np.ones(2)),
    "factor": deriving(lambda self: np.linalg.cholesky(self.q)[1, 0], q=np.array([[1, 0.999], [0.999, 1]])),
    "distribution": deriving(lambda self: Normal(0, self.q), lambda self, x: self.derived),
    "dict": deriving(lambda self: {"rate": self.q}, lambda self, x: x * self.derived["rate"]),
    "closure": deriving(lambda self: (lambda q: lambda x: q * x)(self.q), called),
    "closure on self": deriving(lambda self: lambda x: self.q * x, called),
    "argument": FromArgument(0.5, 2.0),
    "no arguments": WithoutArguments(),
}
SOUND = {
    "unread": deriving(lambda self: f"q is {self.q}", lambda self, x: x),
    "shape": deriving(lambda self: len(self.q), q=np.ones(2)),
    "random": deriving(lambda self: np.random.random() + random.random()),
    "function": deriving(lambda self: lambda x: x / 2, called),
    "method": deriving(lambda self: self.scaled, called),
}


def run(model, **vary):
    vary = vary or {"q": [model.q, model.q]}
    return cupf.ParticleFilter(model, 10, vary=vary, seed=1, device="cpu").run([0.1, 0.2])


@pytest.mark.parametrize("name", STALE)
def test_reading_it_is_an_error(name):
    with pytest.raises(cupf.ModelError, match="'derived' is worked out from 'q'.*property"):
        run(STALE[name])


@pytest.mark.parametrize("name", SOUND)
def test_what_does_not_follow_or_is_not_read_is_no_error(name):
    before = np.random.get_state()[1:3], random.getstate()
    result = run(SOUND[name])
    assert np.array_equal(np.random.get_state()[1], before[0][0]) and np.random.get_state()[2] == before[0][1]
    assert random.getstate() == before[1]
    plain = cupf.ParticleFilter(SOUND[name], 10, batch=2, seed=1, device="cpu").run([0.1, 0.2])
    assert result.log_likelihood == pytest.approx(plain.log_likelihood)


def test_both_may_be_varied():
    mean = run(STALE["square"], q=[1, 1], derived=[0, 1]).mean
    assert not mean[0].any() and mean[1].all()


def test_fitting_is_refused_too():
    with pytest.raises(cupf.ModelError, match="worked out from"):
        cupf.pmmh(STALE["square"], [0.1], {"q": stats.uniform()}, 10, chains=2, draws=2, warmup=2, device="cpu")
    with pytest.raises(cupf.ModelError, match="worked out from"):
        cupf.if2(STALE["square"], [0.1], {"q": (0, 1)}, 10, starts=2, iterations=2, device="cpu")


def test_the_fitted_model_has_them_worked_out_anew():
    model = deriving(lambda self: self.q**2, lambda self, x: x, frozen=True)
    fitted = cupf.if2(model, [0.1], {"q": (0, 1)}, 10, starts=2, iterations=2, seed=1, device="cpu").model
    assert type(fitted) is type(model) and fitted.derived == fitted.q**2 != model.derived == 0.25

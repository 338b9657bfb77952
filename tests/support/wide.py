"""Models with wide arrays."""

from dataclasses import dataclass

import numpy as np

import cupf
from cupf.distributions import Normal
from support.kalman import kalman_filter


@dataclass
class Ring(cupf.Model):
    """Each value moves on to its neighbour. Every second one is seen, so faintly that a few particles will do."""

    states: int
    rho: float = 0.8
    q: float = 0.6
    angles: tuple = ()

    @property
    def r(self):
        return np.sqrt(self.states)

    def initial(self, step):
        return Normal(np.linspace(-2, 2, self.states), 1.0)

    def transition(self, x, step):
        return Normal(self.rho * np.roll(x, 1), self.q)

    def observation(self, x, step):
        return Normal(x[::2], self.r)

    def series(self, steps):
        """With gaps."""
        y = np.random.default_rng(0).normal(0, self.r, (steps, (self.states + 1) // 2))
        y[0, ::3] = y[2:3] = np.nan
        return y

    def system(self):
        eye = np.eye(self.states)
        noise = {"Q": self.q**2 * eye, "R": self.r**2 * eye[::2, ::2], "P0": eye}
        return {"A": self.rho * np.roll(eye, 1, 0), "C": eye[::2], "m0": np.linspace(-2, 2, self.states), **noise}

    def exact(self, y):
        return kalman_filter(y, **self.system())


class Wanderer(cupf.Model):
    """Has every kind of wide node and a loop, and about one particle in five indexes past an end."""

    def __init__(self, width):
        rng = np.random.default_rng(0)
        self.mixing, self.order = rng.normal(size=(width, width)) / width, rng.permutation(width)
        self.table = rng.normal(size=(7, width))

    def initial(self, step):
        return step.rng.normal(size=len(self.order))

    def transition(self, x, step):
        def round_(k, carry):
            return {"v": np.roll(carry["v"], 1) / 2 + self.table[k], "count": carry["count"] + step.rng.poisson(1)}

        v = cupf.loop(7, round_, {"v": x, "count": 0}, until=lambda carry: carry["count"] > 3)["v"]
        chosen = v[step.rng.integers(-len(x) // 8, len(x) + len(x) // 8)]
        return np.concatenate([np.cumsum(self.mixing @ v)[1:] / len(x), [chosen]]) + np.sin(v[self.order]) / v.size

    def log_density(self, y, x, step):
        return -np.max((x - y) ** 2) / 10

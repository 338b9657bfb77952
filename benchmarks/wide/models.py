"""Models with hundreds of values in an observation or a state, written for cupf, and series to run them on."""

from types import SimpleNamespace

import numpy as np

import cupf
from cupf.distributions import Normal, Poisson

CELLS, CELL = 1000, 0.05  # along a side of the robot's map, and the side of each in metres
START, START_SD = (25.0, 25.0, 0.0), (1.0, 1.0, 0.3)
STRIDE, TURN, SLIP = 0.1, 0.01, 0.02
STRAY, TWICE_VARIANCE, TEMPERING = 0.05, 0.08, 0.02

FORCING, DT = 8.0, 0.05
CENTRE, STEP_SD, NOISE_SD = 2.0, 0.1, 20.0


class Robot(cupf.Model):
    """A pose, weighed by looking up where each beam of a laser scan ends. The map is noise, which costs the same."""

    angles = (2,)

    def __init__(self, beams: int):
        self.bearings = np.linspace(-np.pi, np.pi, beams, endpoint=False)
        self.distances = np.random.default_rng(0).random((CELLS, CELLS))

    def initial(self, step):
        return Normal(np.array(START), np.array(START_SD))

    def transition(self, pose, step):
        return Normal(pose + np.stack([STRIDE * np.cos(pose[2]), STRIDE * np.sin(pose[2]), TURN]), SLIP)

    def log_density(self, ranges, pose, step):
        directions = pose[2] + self.bearings
        ends = pose[0] + ranges * np.cos(directions), pose[1] + ranges * np.sin(directions)
        i, j = (np.clip(np.floor(end / CELL), 0, CELLS - 1) for end in ends)
        return TEMPERING * np.log(STRAY + np.exp(-(self.distances[i, j] ** 2) / TWICE_VARIANCE)).sum()


def runge_kutta(x, roll):
    """One step of the Lorenz 96 equations. `roll` shifts the states round their ring."""

    def rate(x):
        return roll(x, 1) * (roll(x, -1) - roll(x, 2)) - x + FORCING

    k1 = rate(x)
    k2 = rate(x + DT / 2 * k1)
    k3 = rate(x + DT / 2 * k2)
    k4 = rate(x + DT * k3)
    return x + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


class Lorenz(cupf.Model):
    """Every state is seen, through so much noise that the filter does not collapse."""

    def __init__(self, states: int):
        self.centre = np.full(states, CENTRE)

    def initial(self, step):
        return Normal(self.centre, 1.0)

    def transition(self, x, step):
        return Normal(runge_kutta(x, np.roll), STEP_SD)

    def observation(self, x, step):
        return Normal(x, NOISE_SD)


class Groups(cupf.Model):
    """An SEIR epidemic in groups that mix, with three binomial draws a group and day, reported weekly."""

    max_dt = 1 / 7
    accumulators = ("cases",)

    def __init__(self, groups: int):
        self.contacts = 5 / groups * np.random.default_rng(0).random((groups, groups))

    def initial(self, step):
        counts = {"S": 50_000, "E": 20, "I": 20, "cases": 0}
        return {name: np.full(len(self.contacts), count) for name, count in counts.items()}

    def transition(self, x, step):
        rates = {"S": self.contacts @ x["I"] / 60_000, "E": 1.0, "I": 1.5}
        left = {name: step.rng.binomial(x[name], -np.expm1(-rate * step.dt)) for name, rate in rates.items()}
        return {
            "S": x["S"] - left["S"],
            "E": x["E"] + left["S"] - left["E"],
            "I": x["I"] + left["E"] - left["I"],
            "cases": x["cases"] + left["E"],
        }

    def mean_reports(self, x):
        return 0.01 * x["cases"] + 1

    def observation(self, x, step):
        return Poisson(self.mean_reports(x))


MODELS = {"robot": Robot, "lorenz": Lorenz, "groups": Groups}


def series(name: str, width: int, steps: int) -> np.ndarray:
    """(steps, width). The epidemic is simulated without cupf, so that nothing is traced before a first run."""
    rng = np.random.default_rng(1)
    if name != "groups":
        return rng.uniform(1, 10, (steps, width))
    model, day, reports = Groups(width), SimpleNamespace(rng=rng, dt=Groups.max_dt), []
    x = model.initial(day)
    for _ in range(steps):
        x["cases"] = 0
        for _ in range(7):
            x = model.transition(x, day)
        reports.append(rng.poisson(model.mean_reports(x)))
    return np.array(reports, float)

"""Every form of model code against plain NumPy on one particle."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
from scipy import special
from support.programs import BACKENDS, assert_same, each_way, results_of


@dataclass(frozen=True, slots=True)
class Helper:
    gains: np.ndarray

    def pick(self, k):
        return self.gains[k]


RANDOM = np.random.default_rng(1)
ATTRIBUTES = {
    "A": RANDOM.normal(size=(3, 3)),
    "sparse": np.array([[1, 0, 0], [0.5, 0, 2]]),
    "heights": RANDOM.normal(size=(300, 400)),
    "cube": RANDOM.normal(size=(2, 3, 2)),
    "land": np.array([True, False, True]),
    "listed": [0.5, -1.5, 2],
    "nested": ((1, 2.5), (3.5, 4), (5, 6)),
    "helpers": {"first": [Helper(np.array([3.0, 5.0, 7.0]))]},
    "q": 0.3,
    "flag": True,
}


def regime(x):
    return (x[0] > 0).astype(int) + (x[1] > 0)


def cell(x):
    return np.floor(np.clip(x[:2] * 40 + 150, 0, 299)).astype(int)


def covariance(x):
    return np.outer(x, x) + np.eye(3)


def assigned(self, x, step):
    moved = np.zeros_like(x)
    moved[0] = x[2]
    moved[1:] = 2 * x[:2]
    moved[-1] += 1.5
    moved *= self.q
    view = moved[:2]
    view[0] = 4
    x[x < 0] = 0
    x[regime(moved)] = -1
    return np.hstack([moved, x])


def matrix_filled(self, x, step):
    turn = np.zeros_like(x, shape=(2, 2))
    turn[0], turn[1, 0], turn[1, 1] = [np.cos(x[0]), -np.sin(x[0])], np.sin(x[0]), np.cos(x[0])
    return turn @ x[1:]


def looped(self, x, step):
    a, b, *_ = x
    for k in range(4):
        a, b = b, a + self.q * k * np.tanh(b) if self.flag else a
    return [a, b, sum(x), sum(value > 0 for value in x), len(x), np.isscalar(a)]


VECTORS = {
    "arithmetic": lambda self, x, step: (2 * x - x[0]) / (1 + x**2) + self.listed - np.float64(0.25) * -x,
    "array of symbols": lambda self, x, step: np.array([x[0], 1.5]) * x[1] + np.exp(np.array([x[1], x[2]])) * self.q,
    "matrix of symbols": lambda self, x, step: np.array([[x[0], 1], [0, x[1]]]) @ x[:2],
    "attribute times array": lambda self, x, step: np.maximum(self.A @ np.array([x[0], x[1], 1.0]), 0),
    "products": lambda self, x, step: np.hstack([self.A @ x, x @ self.A, self.sparse @ x, x @ x, self.listed @ x]),
    "dot": lambda self, x, step: np.hstack([np.dot(self.A, x), x.dot(x), self.sparse.dot(x), np.dot(x[0], x[1])]),
    "matrices": lambda self, x, step: np.hstack([(self.sparse @ covariance(x) @ self.sparse.T).ravel(), x[0].sum()]),
    "reductions": lambda self, x, step: [x.sum(), np.prod(x), x.min(), np.max(x), x.mean(), np.mean(x), np.sum(x[:0])],
    "axes": lambda self, x, step: np.hstack([np.sum(self.A * x, axis=0), (self.A * x).max(1, keepdims=True)[:, 0]]),
    "any and all": lambda self, x, step: [np.any(x > 1), (x > -1).all(), np.sum([x[0], x[1]])],
    "running": lambda self, x, step: np.hstack([np.cumsum(x), x.cumprod(), np.diff(x)]),
    "joins": lambda self, x, step: np.concatenate([np.stack([x[2], 3.0]), np.roll(x, 1), [1], x[::-1], np.flip(x)[:1]]),
    "diagonals": lambda self, x, step: np.hstack([np.diag(x) @ self.listed, np.trace(covariance(x))]),
    "choices": lambda self, x, step: np.hstack([np.where(x > 0, x, self.listed), x.clip(-1, 1), np.sinc(x[0])]),
    "select": lambda self, x, step: np.select([x < -1, x < 0], [x, 2], 3),
    "like": lambda self, x, step: np.hstack([np.ones_like(x[:1]), np.full_like(x[0], self.q), np.zeros_like(x[0])]),
    "assigned": assigned,
    "matrix filled": matrix_filled,
    "looped": looped,
    "scipy on attributes": lambda self, x, step: scipy.linalg.expm(self.A * self.q) @ x * math.sqrt(self.A.max()),
    "special": lambda self, x, step: special.expit(x) + special.log_ndtr(x) + special.gammaln(x**2 + 1),
    "spread": lambda self, x, step: np.hstack([x.var(), np.std(self.A * x, 0, ddof=1), np.count_nonzero(x > 0)]),
    "cross": lambda self, x, step: np.hstack([np.cross(x, self.A)[1], np.inner(self.A, x), np.polyval(x, self.q)]),
    "blocks": lambda self, x, step: np.kron(np.eye(2), np.block([[x[0], 1], [0, step.dt]]))[2] * np.nan_to_num(x[1]),
    "time": lambda self, x, step: x[0] * step.dt + np.cos(step.t),
}
MATRICES_AND_TABLES = {
    "norms": lambda self, x, step: [np.linalg.norm(x, order) for order in (None, 1, 2, 3, np.inf, -np.inf, 0)],
    "norms of rows": lambda self, x, step: np.hstack([np.linalg.norm(self.A - x, axis=1), np.linalg.norm(self.A * x)]),
    "cholesky": lambda self, x, step: np.linalg.cholesky(covariance(x)),
    "large cholesky": lambda self, x, step: np.linalg.cholesky(np.outer(*[np.tile(x, 3)] * 2) + np.eye(9))[-1],
    "inverse": lambda self, x, step: np.linalg.inv(covariance(x)[::-1]),
    "pivoting": lambda self, x, step: np.linalg.inv(np.stack([np.stack([0 * x[0], 2]), np.stack([1, x[1]])])),
    "solve": lambda self, x, step: np.hstack([np.linalg.solve(covariance(x), x), np.linalg.solve(self.A, x)]),
    "large solve": lambda self, x, step: np.linalg.solve(np.outer(*[np.tile(x, 3)] * 2) + np.eye(9), np.arange(9)),
    "rows": lambda self, x, step: np.hstack([self.A[regime(x)], self.A[:, regime(x)], self.A[1, regime(x)]]),
    "middle axis": lambda self, x, step: np.hstack([self.cube[:, regime(x), 1], self.cube[..., regime(x), :][0]]),
    "map": lambda self, x, step: [self.heights[tuple(cell(x))], self.heights[cell(x)[0]][cell(x)[1]]],
    "vector of indices": lambda self, x, step: np.hstack([self.heights[cell(x), 7], self.heights[cell(x), cell(x)]]),
    "derived table": lambda self, x, step: [(2 * self.A.T)[0, regime(x)], np.cumsum(self.A)[regime(x)]],
    "boolean table": lambda self, x, step: self.land[regime(x)] & (x[2] > 0),
    "nested table": lambda self, x, step: self.helpers["first"][0].pick(regime(x)),
    "list as table": lambda self, x, step: [self.listed[regime(x)], self.nested[regime(x)][1], self.nested[1][0]],
    "take": lambda self, x, step: np.hstack([np.take(self.A, regime(x), 1), x.take(regime(x)), np.take(x, [2, 0])]),
    "choose": lambda self, x, step: np.choose(regime(x), [x, self.q, 2 * x[0]]),
    "extremes": lambda self, x, step: np.hstack([x.argmax(), np.argmin(np.round(self.A * x), axis=1)]),
    "bins": lambda self, x, step: [np.digitize(np.round(x), [2, 0, -1]), np.searchsorted([-1, 0, 2], np.round(x))],
    "interp": lambda self, x, step: [np.interp(x, [-1, 0, 0.25, 1, 1.5], self.heights[0, :5]), np.interp(x, [0], [1])],
    "interp of the state": lambda self, x, step: np.interp([-2, -1, 0.5, 1, 3], [-1, 0, 1], x, left=7, right=8),
    "determinant": lambda self, x, step: [np.linalg.det(covariance(x)[::-1]), np.linalg.det(np.diag(np.round(x)))],
    "matrix power": lambda self, x, step: [np.linalg.matrix_power(covariance(x), n)[0, 1] for n in (-1, 0, 3)],
    "state as table": lambda self, x, step: np.hstack([x[regime(x)], covariance(x)[regime(x), 1:]]),
}

GROUPS = {"vectors": VECTORS, "matrices and tables": MATRICES_AND_TABLES}


@each_way(on_gpu=["float32"])
@pytest.mark.parametrize("group", GROUPS)
def test_agrees_with_plain_numpy(backend, group, dtype, hoisted):
    starts = np.round(np.random.default_rng(2).normal(size=(20, 3)) * 64) / 64  # so that no floor is a near thing
    results = results_of(backend, dtype, GROUPS[group], starts, hoisted=hoisted, **ATTRIBUTES)
    model, step = SimpleNamespace(**ATTRIBUTES), SimpleNamespace(t=0.0, dt=1.0)
    for name, piece in GROUPS[group].items():
        expected = np.array([piece(model, start.copy(), step) for start in starts], float)
        assert_same(results[name], expected, 1e-4 if dtype == "float32" else 1e-12, name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_that_is_none_gives_nan(backend, dtype):
    pieces = {"index": lambda self, x, step: [self.A[1, x[0]], self.A[x[0]][x[1]], (self.listed + 0 * x[1])[x[0]]]}
    indices = [2, 0, 3, -1, 0.5, 1e30, np.nan, np.inf, -np.inf]
    results = results_of(backend, dtype, pieces, [[index, 1] for index in indices], **ATTRIBUTES)["index"][:, 0]
    A = ATTRIBUTES["A"]
    assert_same(results[:2], [[A[1, 2], A[2, 1], 2], [A[1, 0], A[0, 1], 0.5]], 1e-7, "inside")
    assert np.isnan(results[2:]).all()

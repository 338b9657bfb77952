"""Neither the trace nor the code grows with an array's width, and a search grows with its logarithm."""

import re

import numpy as np
import pytest
from scipy import special

import cupf
from cupf import distributions as d
from cupf.engines.codegen import model_source
from cupf.ir.program import Signature, Varied
from cupf.layout import Layout
from cupf.tracer import trace_filter

# x is the state, h an input and g a varied attribute. w, A, banded and cov are plain; i and J are traced indices.
FLAT = {
    "elementwise": "np.where(x > w, special.expit(x * h), np.clip(g, 0, x) ** 2) + np.round(x, 1).astype(int) % 3",
    "choosing": "np.select([x > 0, x < -1], [w, h], 2) + np.choose(J % 2, [x, g]) + np.nan_to_num(x) + np.sinc(x)",
    "reductions": "x / x.sum() + x.prod() + x.max() + x.std() + np.any(x > 0) + np.logaddexp.reduce(x) + x.argmin()",
    "along an axis": "(A * x).sum(0) + (A * x).min(axis=1) + np.argmax(A * x, 0) + np.var(x.reshape(4, -1), 1).sum()",
    "running": "np.cumsum(x) + np.cumprod(A * x, axis=0)[-1] + np.maximum.accumulate(h) + np.diff(x, prepend=0)",
    "norms": "np.linalg.norm(x) + np.linalg.norm(A - x, 1, axis=0) + np.trace(A * x) + np.count_nonzero(x)",
    "products": "A @ x + x @ A + x @ h + np.dot(banded, x) + np.inner(A * g, x) + np.outer(x, h) @ w",
    "stacked products": "(np.stack([A, A.T]) @ x.reshape(1, -1, 1)).sum(0)[:, 0] + np.kron(x[::2], [1, 2])",
    "small matrices": "(x.reshape(-1, 2, 2) @ x.reshape(-1, 2, 2)).ravel() + np.cross(*[x.reshape(-1, 3)] * 2).sum()",
    "a plain system": "np.linalg.solve(cov, x) + np.linalg.matrix_power(A * g, 2) @ x",
    "slices": "x[::-1] + np.append(x[1::2], x[::2]) + np.tile(x[: n // 2], 2) + np.repeat(x[::2], 2) + x[w.argsort()]",
    "rolls": "np.roll(x, 1) - np.roll(x.reshape(4, -1), -2, 1).ravel() + np.roll(x.reshape(-1, 4).T, 1, 0).ravel()",
    "joins": "np.stack([x, h], axis=-1).sum(1) + np.block([[x], [g]])[0] + np.diag(np.diag(x)) + np.full_like(x, i)",
    "assignment": "x[1:-1] += x[2:]; x[::2] = 0; x[i] = 3; x.reshape(4, -1)[i, 1:] = 2; x[x > 4] = 4; x",
    "look-ups": "w[J] + A[i] + A[J, J] + A[i][J] + x[J] + x[i] + h[J] + np.take(g, J, mode='clip') + (A * x)[:, i]",
    "assignment at many traced indices": "x[J] = h; x.reshape(-1, 2)[J[::2], 1] += 1; x",
    "a polynomial": "np.polyval([1, 2, 3], x)",
    "continuous draws": "rng.normal(x, g) + rng.uniform(x, h) + rng.gamma(x) + rng.beta(x, 2) + rng.vonmises(x, 1)",
    "more draws": "rng.standard_t(3, n) + rng.laplace(x) + rng.lognormal(x) + rng.exponential(x) + rng.random(n)",
    "counts": "rng.binomial(x, w) + rng.poisson(x) + rng.integers(x, 9) + rng.integers(5, size=n) + rng.choice(x, n)",
    "many groups": "rng.multinomial(x, [0.2, 0.8])[:, 0] + rng.euler_multinomial(x, np.stack([g, h], -1), 1).sum(1)",
    "normal vectors": "rng.multivariate_normal(x, cov) + rng.multivariate_normal([0, 1], cov[:2, :2], n)[:, 0]",
    "few categories": "rng.choice(3, n, p=[0.2, 0.3, 0.5]) + d.Categorical(np.stack([x, 1 - x], -1)).log_density(h)",
    "densities": "x + d.StudentT(3, x, g).log_density(h) + d.NegativeBinomial(mean=x, size=w).log_density(h)",
    "a diagonal covariance": "d.MultivariateNormal(x, np.diag(g))",
    "a diagonal matrix": "np.linalg.solve(np.diag(x), h) + rng.multivariate_normal(x, np.diag(g))",
    "a dense covariance": "x + d.MultivariateNormal(x, cov).log_density(h)",
    "rows of chances": "d.Categorical(A * x)",
}
LOGARITHMIC = {
    "searchsorted": "np.searchsorted(w, x) + np.searchsorted(h, x[0])",
    "digitize": "np.digitize(x, w)",
    "interp": "np.interp(x, w, w) + np.interp(x, h, g)",
    "choice": "rng.choice(n, n, p=w) + rng.choice(w, p=x)",
    "many categories": "rng.multinomial(9, x) + rng.euler_multinomial(9, x, 1)",
}


class Written(cupf.Model):
    def __init__(self, code, n):
        rng = np.random.default_rng(0)
        self.code, self.w, self.g, self.A = code, rng.random(n), np.ones(n), rng.random((n, n))
        self.banded, self.cov = np.triu(np.tril(self.A, 1), -1), self.A @ self.A.T + np.eye(n)

    def initial(self, step):
        return d.Normal(self.w, 1)

    def transition(self, x, step):
        names = {name: getattr(self, name) for name in ("w", "g", "A", "banded", "cov")}
        names |= {"np": np, "special": special, "d": d, "rng": step.rng, "x": x, "h": step.inputs["h"], "n": len(x)}
        *statements, result = f"i, J = x[0].astype(int), x.astype(int); {self.code}".split("; ")
        exec("\n".join(statements), names)
        return eval(result, names)

    def observation(self, x, step):
        return d.Normal(x, self.g)


@pytest.fixture(autouse=True)
def one_round_at_a_time(monkeypatch):
    """Past some width a loop's body is written four times, which is no growth."""
    monkeypatch.setattr("cupf.engines.listing._TOGETHER", 1)


def sizes(code, n):
    """How many nodes there are, and how many characters of code besides numbers and advice on unrolling."""
    signature = Signature(Layout(((n,),)), (("h", (n,)),), (Varied("g", (n,)),))
    program = trace_filter(Written(code, n), signature)
    texts = [model_source(program, "float32", lanes).code for lanes in (1, 32)]
    lengths = [len(re.sub(r"#pragma.*|if .* break;|\d|\s", "", text)) for text in texts]
    return np.array([sum(len(graph.nodes) for graph in program.graphs.values()), *lengths])


@pytest.mark.filterwarnings("ignore:The constructor")
@pytest.mark.parametrize("name", FLAT)
def test_it_does_not_grow(name):
    narrow, wide = sizes(FLAT[name], 72), sizes(FLAT[name], 144)
    assert wide[0] == narrow[0] and (wide <= 1.02 * narrow).all(), (narrow, wide)


@pytest.mark.filterwarnings("ignore:The constructor")
@pytest.mark.parametrize("name", LOGARITHMIC)
def test_each_doubling_adds_the_same(name):
    first, second = np.diff([sizes(LOGARITHMIC[name], n) for n in (64, 128, 256)], axis=0)
    assert (second <= 1.1 * first).all(), (first, second)


@pytest.mark.filterwarnings("ignore:The constructor")
def test_a_python_loop_that_rebuilds_an_array_meets_the_limit():
    with pytest.raises(cupf.ModelError, match="cupf.loop"):
        sizes("for k in range(n): x[k] = x.sum(); x", 700)


def test_a_dense_covariance_of_many_observed_values_is_refused_with_a_remedy():
    model = cupf.models.LinearGaussian(1, np.ones((500, 1)), 1, np.eye(500) + 1, 0, 1)
    with pytest.raises(cupf.ModelError, match="too large.* Multiply y"):
        trace_filter(model, Signature(Layout(((500,),))))

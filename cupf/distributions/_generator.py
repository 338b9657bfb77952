"""`step.rng`: the methods of `numpy.random.Generator` that can be traced, with the same arguments."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cupf.distributions import _categories as categories
from cupf.distributions import _draws as draws
from cupf.errors import ModelError, warn
from cupf.ir.arrays import is_wide
from cupf.symbolic import messages
from cupf.symbolic.arrays import array_of, numbers_or_symbols, symbols_of, traced, wrap
from cupf.symbolic.indexing.reading import take
from cupf.symbolic.symbols import INT, Symbol, is_traced, require_size
from cupf.symbolic.wide import each, goes_wide, packed, unpack


def _shape(size: Any, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """That of the draws, given those of the arguments."""
    common = np.broadcast_shapes(*shapes)
    shape = common if size is None else tuple(map(operator.index, size if isinstance(size, tuple | list) else (size,)))
    require_size(*shape)
    if np.broadcast_shapes(shape, common) != shape:
        raise ModelError(f"size={shape} is too small for arguments of shape {common}. Leave it out.")
    return shape


def _independent(draw: Callable[..., Symbol], size: Any, *arguments: Any) -> Any:
    arrays = [symbols_of(argument) for argument in arguments]
    return draws.independent(draw, _shape(size, *(array.shape for array in arrays)), *arrays)


def _whole(values: Any) -> Any:
    """Counts and positions are integers in NumPy."""
    return each(lambda value: value.ranked(INT), values)


def _tell_of_routes(name: str, n: Any, weights: Any) -> None:
    """A list of vectors looks like one for each route, but is read as one for each group."""
    if not isinstance(weights, list | tuple) or not any(isinstance(part, np.ndarray) and part.ndim for part in weights):
        return
    shapes, message = {np.shape(part) for part in weights}, messages.ROUTES.format(name=name)
    if len(shapes) > 1 or (np.ndim(weights[0]) == 1 and np.shape(n)[-1:] not in ((), (1,), (len(weights),))):
        raise ModelError(message)
    warn(message)


def _counts(
    draw: Callable[..., list[Symbol]], wide: Callable[..., Any], size: Any, n: Any, weights: Any, *others: Any
) -> Any:
    """One vector of counts for each element of `n`, each vector along the last axis of `weights`, and so on.

    `draw` takes one vector's arguments, and `wide`, which is for long vectors, takes arrays.
    """
    rows, scalars = symbols_of(weights), [symbols_of(value) for value in (n, *others)]
    if not rows.ndim or not rows.shape[-1]:
        raise ModelError(f"A vector of probabilities or rates is needed here, but this has shape {rows.shape}.")
    shape, count = _shape(size, rows.shape[:-1], *(array.shape for array in scalars)), rows.shape[-1]
    require_size(*shape, count)
    rows, scalars = np.broadcast_to(rows, (*shape, count)), [np.broadcast_to(each, shape) for each in scalars]
    if is_wide(count):
        return wide(*(wrap(traced(each)) for each in (scalars[0], rows, *scalars[1:])))
    given = [*scalars, *(rows[..., k] for k in range(count))]

    def of_one(first: Symbol, *rest: Symbol) -> list[Symbol]:
        return draw(first, list(rest[-count:]), *rest[:-count])

    if goes_wide(shape, given):
        with packed(shape, given) as symbols:
            counts = of_one(*symbols)
        return np.stack([unpack(each, shape) for each in counts], axis=-1)
    return array_of([each for own in zip(*(x.flat for x in given), strict=True) for each in of_one(*own)], rows.shape)


class Generator:
    """Draws for one particle. An argument outside its domain gives NaN."""

    def random(self, size: Any = None) -> Any:
        return _independent(draws.random, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _independent(draws.uniform, size, low, high)

    def standard_normal(self, size: Any = None) -> Any:
        return _independent(draws.standard_normal, size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _independent(draws.normal, size, loc, scale)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Any:
        """The last three are ignored: `cov` is always checked, and factored by Cholesky's method."""
        (centre, matrix), shape = draws.mean_and_covariance(mean, cov), _shape(size)
        require_size(*shape, len(centre))
        if is_wide(*shape):
            normals = draws.independent(draws.standard_normal, shape + centre.shape)
            return wrap(centre) + normals @ draws.factor_of(matrix).T
        drawn = [value for _ in range(math.prod(shape)) for value in draws.multivariate_normal(centre, matrix)]
        return array_of(drawn, shape + centre.shape)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return _independent(draws.lognormal, size, mean, sigma)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _independent(draws.laplace, size, loc, scale)

    def standard_t(self, df: Any, size: Any = None) -> Any:
        return _independent(draws.student_t, size, df, 0, 1)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return _independent(draws.exponential, size, scale)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        return _independent(draws.gamma, size, shape, scale)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        return _independent(draws.beta, size, a, b)

    def vonmises(self, mu: Any, kappa: Any, size: Any = None) -> Any:
        return _independent(draws.von_mises, size, mu, kappa)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = "int64", endpoint: bool = False
    ) -> Any:
        if np.dtype(dtype).kind not in "biu":
            raise ModelError(f"integers draws whole numbers, but dtype is {np.dtype(dtype)}. Leave it out.")
        low, high = (0, low) if high is None else (low, high)
        drawn = _independent(lambda a, b: categories.integer(a, b + int(endpoint)), size, low, high)
        return drawn.astype(bool if np.dtype(dtype) == bool else int)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return _whole(_independent(draws.binomial, size, n, p))

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return _whole(_independent(draws.poisson, size, lam))

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        _tell_of_routes("multinomial", n, pvals)
        return _whole(_counts(categories.multinomial, categories.wide_multinomial, size, n, pvals))

    def euler_multinomial(self, n: Any, rates: Any, dt: Any) -> Any:
        """How many of `n` leave at each of the competing rates within `dt`. Those who stay are left out."""
        _tell_of_routes("euler_multinomial", n, rates)
        return _counts(categories.euler_multinomial, categories.wide_euler_multinomial, None, n, rates, dt)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        options = symbols_of(a) if is_traced(a) else np.asarray(a)
        count = len(options) if options.ndim else operator.index(a)
        if count < 1 or (not replace and math.prod(_shape(size)) > 1):
            raise ModelError("choice needs at least one option, and draws several only with replace=True.")
        if p is None:
            index = _independent(lambda: categories.integer_below(count), size)
        else:
            chances = numbers_or_symbols(p if is_traced(p) or isinstance(p, np.ndarray) else np.asarray(p))
            if chances.shape != (count,):
                raise ModelError(f"choice has {count} options, but p has shape {chances.shape}.")
            draw = (
                categories.categorical_among(chances)
                if is_wide(count)
                else lambda: categories.categorical(list(chances))
            )
            index = _independent(draw, size)
        return take(options, index) if options.ndim else _whole(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        known = ", ".join(method for method in vars(Generator) if not method.startswith("_"))
        raise ModelError(f"step.rng has no method {name!r}. It has {known}.")

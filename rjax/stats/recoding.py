"""Recovering X from an H that only recodes it: by a linear map, and a function of each column.

A kernel on such an H fits slowly, and X would seem to add what H already holds.
"""

import numpy as np
from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, fori_loop, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul
from rjax.stats.regression import center, standardize

_RIDGES = np.geomspace(1e-7, 1e3, 21)
_UNEXPLAINED = 0.05  # with more, a fit could overfit enough to hide a real bypass
_ELEMENTS = 2**20
_SQUARINGS = 6


@compiled(4)
def recovered(x: Array, h: Array, shares: Array, seen: Array, linear: bool) -> Array:
    """X as predicted from H on every row, by fits to the rows that have weight in `seen`.

    A column that H does not all but determine is left at its mean. `linear` allows no functions of
    columns.
    """
    seen = seen / seen.sum()
    features = [standardize(h, shares)]
    if not linear:
        # H may be functions of mixtures of X, or mixtures of functions of X.
        unmixed = _predicted(features[0], _straightened(x, features[0], shares, seen), seen)[0]
        features += [_straightened(each, x, shares, seen) for each in (h, unmixed)]
    centered = center(x, seen)
    fits = [(0 * centered, _UNEXPLAINED * stop_gradient(matmul(seen, centered**2)))]
    fits += [_predicted(each, x, seen) for each in features]
    predictions, errors = (xp.stack(each) for each in zip(*fits, strict=True))
    best = xp.take_along_axis(predictions, xp.argmin(errors, 0)[None, None], 0)[0]
    return best + matmul(seen, x)


def _predicted(features: Array, targets: Array, seen: Array) -> tuple[Array, Array]:
    """The centred targets by ridge regression, and their errors when a row is left out.

    Each target has the ridge that makes its error least.
    """
    features, columns = center(features, seen), center(targets, seen)
    _, values, axes = factorize.svd(linalg.safe_sqrt(seen)[:, None] * features)
    scores = matmul(features, axes.T)
    cross, ridges = matmul(scores.T * seen, columns), xp.asarray(_RIDGES, values.dtype)

    def improve(place: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        gains = 1 / (values**2 + ridges[place])
        room = xp.maximum(1 - seen * (1 + matmul(scores**2, gains)), 1e-3)[:, None]
        fit = matmul(scores, gains[:, None] * cross)
        error = stop_gradient(matmul(seen, ((columns - fit) / room) ** 2))
        return xp.where(error < state[1], fit, state[0]), xp.minimum(error, state[1])

    nothing = xp.zeros_like(columns), xp.full(columns.shape[1], np.inf, columns.dtype)
    return fori_loop(len(ridges), improve, nothing)


def _straightened(columns: Array, guide: Array, shares: Array, seen: Array) -> Array:
    """For each column, the function of it that is best predicted linearly from `guide`.

    This is one step of Breiman and Friedman's alternating conditional expectations, on a few
    functions of the column.
    """
    root = linalg.safe_sqrt(seen)[:, None]
    axes, values, _ = factorize.svd(root * center(standardize(guide, shares), seen))
    projector = root * axes * (values * linalg.rsqrt(values**2 + 1e-6))

    def straighten(part: Array) -> Array:
        basis = _orthonormal(_functions_of(part.T, shares), seen)
        overlaps = matmul(basis.reshape(-1, len(seen)), projector).reshape(*basis.shape[:2], -1)
        overlaps = stop_gradient(overlaps).swapaxes(0, 1)
        square = matmul(overlaps, overlaps.swapaxes(1, 2))
        for _ in range(_SQUARINGS):
            square = square / linalg.nonzero(xp.abs(square).max((1, 2), keepdims=True))
            square = matmul(square, square)
        top = xp.take_along_axis(
            square, xp.argmax(xp.diagonal(square, 0, 1, 2), 1)[:, None, None], 1
        )
        return xp.sum(top[:, 0].T[..., None] * basis, 0)

    return standardize(map_batches(straighten, columns.T, max(1, _ELEMENTS // len(seen))).T, shares)


def _functions_of(columns: Array, shares: Array) -> list[Array]:
    """Each (N, d): the columns, the inverses of the usual activations, and powers of the ranks.

    Ranks undo any rising function, but roughly, which an ill-conditioned mixture magnifies.
    """
    fixed = stop_gradient(columns)
    order = xp.argsort(fixed, 0)
    ranked, masses = xp.take_along_axis(fixed, order, 0), stop_gradient(shares)[order]
    through = xp.cumsum(masses, 0)
    # Equal values share the middle of their ranks.
    before = linalg.running_max(xp.where(ranked != xp.roll(ranked, 1, 0), through - masses, 0))
    after = linalg.running_min(xp.where(ranked != xp.roll(ranked, -1, 0), through, 1)[::-1])[::-1]
    ranks = xp.take_along_axis(before + after - 1, xp.argsort(order, 0), 0)
    ranks = xp.clip(ranks, 1 / len(ranks) - 1, 1 - 1 / len(ranks))
    normal = linalg.erf_inverse(ranks)
    powers = [each**power for each in (normal, ranks) for power in (1, 2, 3)]
    # Logarithms undo exp, the sigmoid and tanh, where a column is in their range.
    inverses = [
        xp.maximum(columns, 0),
        xp.sign(fixed) * linalg.nonzero(xp.abs(columns)) ** (1 / 3),
        xp.arcsinh(columns),
    ]
    for inner in (columns, 1 - columns, 1 + columns):
        inside = (inner > 0) | (shares[:, None] == 0)
        inverses.append(xp.log(xp.where(inside.all(0) & (inner > 0), inner, 1)))
    return [standardize(each, shares) for each in (columns, *inverses)] + powers


def _orthonormal(functions: list[Array], seen: Array) -> Array:
    """(functions, d, N), by Gram and Schmidt. One that the earlier ones span becomes 0."""
    basis: list[Array] = []
    for function in functions:
        left = whole = center(function, seen)
        for earlier in basis:
            left = left - earlier * matmul(seen, earlier * left)
        variances = matmul(seen, left**2)
        is_new = variances > 1e-5 * matmul(seen, whole**2)
        basis.append(left * xp.where(is_new, linalg.rsqrt(xp.where(is_new, variances, 1)), 0))
    return xp.stack(basis).swapaxes(1, 2)

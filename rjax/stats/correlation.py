"""Correlations between columns of scores, and the sampling error of a mean."""

from jax import Array

from rjax.numerics import linalg
from rjax.numerics.backend import compiled, scatter, xp
from rjax.numerics.hashing import first_copies
from rjax.numerics.linalg import matmul
from rjax.stats.regression import standardize


def correlation_matrix(a: Array, b: Array, shares: Array) -> Array:
    """Of each column of `a` with each of `b`; 0 for a constant column."""
    return matmul(standardize(a, shares).T * shares, standardize(b, shares))


@compiled()
def correlations(a: Array, b: Array, shares: Array) -> tuple[Array, Array]:
    """Column by column, 0 where one is constant; and each row's influence on them."""
    a, b = standardize(a, shares), standardize(b, shares)
    values = xp.clip(matmul(shares, a * b), -1, 1)
    return values, a * b - values * (a**2 + b**2) / 2


def correlation_from(covariance: Array, first_variance: Array, second_variance: Array) -> Array:
    """Of scores whose moments were added up batch by batch; 0 where one is constant."""
    deviations = linalg.safe_sqrt(first_variance) * linalg.safe_sqrt(second_variance)
    return xp.clip(covariance * linalg.safe_reciprocal(deviations), -1, 1)


def standard_error(influence: Array, shares: Array, units: Array) -> Array:
    """Of the weighted mean of (N, k) centred values, where only whole `units` are independent."""
    units = first_copies(xp.asarray(units), xp.ones(len(units), bool))
    totals = scatter(xp.zeros_like(influence), units, shares[:, None] * influence, add=True)
    count = (scatter(xp.zeros_like(shares), units, shares, add=True) > 0).sum(dtype=shares.dtype)
    return linalg.safe_sqrt((totals**2).sum(0)) * xp.sqrt(count / (count - 1))

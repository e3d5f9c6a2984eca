"""Regressing covariates, such as position or length, out of features and scores."""

from typing import Any

import jax
from jax import Array

from rjax.numerics import linalg
from rjax.numerics.backend import compiled, fori_loop, xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul
from rjax.numerics.sharding import Axes, heaviest, sum_across, take_rows
from rjax.numerics.whitening import whitening


def covariate_basis(columns: Array, weights: Array, axes: Axes = ()) -> Array:
    """Centred columns Q with the same span and Qᵀ p Q = I, but for zeros where some repeat."""

    def whiten(_: Array, columns: Array) -> Array:
        columns = columns - stop_gradient(take_rows(columns, heaviest(weights, axes), axes))
        columns = columns - sum_across(matmul(weights, columns), axes)
        covariance = sum_across(matmul(columns.T * weights, columns), axes)
        return matmul(columns, whitening(covariance).matrix)

    # The second pass removes the error of the first, which grows with the condition number.
    return fori_loop(2, whiten, columns.astype(weights.dtype))


@compiled(3)
def regress_out(scores: Any, columns: Array | None, weights: Array, axes: Axes = ()) -> Any:
    """Each (N, k) array of a pytree, less its fit to the covariates."""
    if columns is None:
        return scores
    basis = covariate_basis(columns, weights, axes)

    def residual(part: Array) -> Array:
        return part - matmul(basis, sum_across(matmul(basis.T * weights, part), axes))

    return jax.tree.map(residual, scores)


def unexplained(zscores: Array, columns: Array | None, weights: Array) -> Array:
    """Z-scores of what the covariates leave of these; 0 where that is only rounding."""
    if columns is None:
        return zscores
    left = regress_out(zscores, columns, weights)
    variances = matmul(weights, left**2)
    alive = variances > 16 * linalg.epsilon(left.dtype)
    return left * xp.where(alive, linalg.rsqrt(xp.where(alive, variances, 1)), 0)

"""Covariates, such as position or length, which are regressed out of every view's features."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels import rows as kernel_rows
from rjax.kernels.dot import Linear
from rjax.numerics import linalg
from rjax.numerics.checks import Valid
from rjax.numerics.control import is_traced
from rjax.numerics.linalg import matmul
from rjax.numerics.whitening import whitening

MOST_CATEGORIES = 2048


def checked_covariates(
    covariates: Any, rows: int, dtype: np.dtype, name: str = "covariates"
) -> tuple[Array | None, Valid]:
    """Columns to regress on: floats as they are, and an indicator for each value of the rest."""
    if covariates is None:
        return None, True
    table = covariates if isinstance(covariates, Array) else np.asanyarray(covariates)
    if table.ndim not in (1, 2) or len(table) != rows or not table.size:
        raise ValueError(f"{name} must have shape ({rows},) or ({rows}, c), not {table.shape}")
    if table.dtype.kind in "iubUS":
        table = _indicators(name, table)
    table = kernel_rows.as_view(name, table)
    origin = kernel_rows.find_origin(table, Linear(), dtype)
    columns, valid = kernel_rows.checked_rows(name, table, Linear(), origin)
    return columns, valid & kernel_rows.require_spread(name, table, dtype)


def covariate_basis(columns: Array, weights: Array) -> Array:
    """Centred columns Q with the same span and Qᵀ p Q = I, but for zeros where some repeat."""

    def whiten(columns: Array, _: None) -> tuple[Array, None]:
        columns = columns - lax.stop_gradient(columns[jnp.argmax(weights)])
        columns = columns - matmul(weights, columns)
        return matmul(columns, whitening(matmul(columns.T * weights, columns)).matrix), None

    # The second pass removes the error of the first, which grows with the condition number.
    return lax.scan(whiten, columns.astype(weights.dtype), length=2)[0]


@jax.jit
def regress_out(scores: Any, columns: Array | None, weights: Array) -> Any:
    """Each (N, k) array of a pytree, less its fit to the covariates."""
    if columns is None:
        return scores
    basis = covariate_basis(columns, weights)
    return jax.tree.map(lambda part: part - matmul(basis, matmul(basis.T * weights, part)), scores)


def unexplained(zscores: Array, columns: Array | None, weights: Array) -> Array:
    """Z-scores of what the covariates leave of these; 0 where that is only rounding."""
    if columns is None:
        return zscores
    left = regress_out(zscores, columns, weights)
    variances = matmul(weights, left**2)
    alive = variances > 16 * linalg.epsilon(left.dtype)
    return left * jnp.where(alive, lax.rsqrt(jnp.where(alive, variances, 1)), 0)


def _indicators(name: str, labels: Array | np.ndarray) -> np.ndarray:
    if is_traced(labels):
        raise ValueError(
            f"{name} holds categories, whose number sets a shape, so it cannot be traced; "
            "close over it, or pass one-hot floats"
        )
    table = np.asarray(labels).reshape(len(labels), -1)
    codes = [np.unique(column, return_inverse=True)[1] for column in table.T]
    count = sum(int(column.max()) + 1 for column in codes)
    if count > (most := min(MOST_CATEGORIES, len(table) // 2)):
        raise ValueError(
            f"{name} has {count:,} categories, and {len(table):,} rows allow {most:,}; "
            "bin them, or pass floats for a linear trend"
        )
    return np.hstack([np.eye(column.max() + 1, dtype=np.float32)[column] for column in codes])

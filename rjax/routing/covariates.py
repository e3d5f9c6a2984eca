"""Covariates, such as position or length, which are regressed out of every view's features."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels import rows as kernel_rows
from rjax.kernels.dot import Linear
from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.checks import Valid, evaluate_now
from rjax.numerics.collectives import Axes, heaviest, sum_across, take_rows
from rjax.numerics.control import is_traced
from rjax.numerics.linalg import matmul
from rjax.numerics.shards import RowSplit, find_split, on_shards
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
    columns, _, valid = kernel_rows.rows_to_fit(
        name, kernel_rows.as_view(name, table), Linear(), dtype
    )
    return columns, valid


def covariate_reader(table: Array | np.ndarray, dtype: np.dtype) -> FittedKernel:
    """For a stream: it accepts each batch's covariates, measured from the origin of these."""
    origin = kernel_rows.find_origin(table, Linear(), dtype)
    return FittedKernel(Linear(), origin, table.shape[1], dtype.name)


def covariate_basis(columns: Array, weights: Array, axes: Axes = ()) -> Array:
    """Centred columns Q with the same span and Qᵀ p Q = I, but for zeros where some repeat."""

    def whiten(columns: Array, _: None) -> tuple[Array, None]:
        columns = columns - lax.stop_gradient(take_rows(columns, heaviest(weights, axes), axes))
        columns = columns - sum_across(matmul(weights, columns), axes)
        covariance = sum_across(matmul(columns.T * weights, columns), axes)
        return matmul(columns, whitening(covariance).matrix), None

    # The second pass removes the error of the first, which grows with the condition number.
    return lax.scan(whiten, columns.astype(weights.dtype), length=2)[0]


@jax.jit(static_argnums=3)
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
    return left * jnp.where(alive, lax.rsqrt(jnp.where(alive, variances, 1)), 0)


def _indicators(name: str, labels: Array | np.ndarray) -> Array | np.ndarray:
    if is_traced(labels):
        raise ValueError(
            f"{name} holds categories, whose number sets a shape, so it cannot be traced; "
            "close over it, or pass one-hot floats"
        )
    table, split = kernel_rows.as_columns(labels), find_split(labels)
    if split is None:
        table = np.asarray(table)
        values = [np.unique(column) for column in table.T]
    else:
        values = [np.unique(column) for column in np.asarray(evaluate_now(_present, table, split))]
    count = sum(map(len, values))
    if count > (most := min(MOST_CATEGORIES, len(table) // 2)):
        raise ValueError(
            f"{name} has {'at least ' * (split is not None)}{count:,} categories, and "
            f"{len(table):,} rows allow {most:,}; bin them, or pass floats for a linear trend"
        )
    if split is not None:
        return evaluate_now(jax.jit(_one_hot, static_argnums=2), table, values, jnp)
    return _one_hot(table, values, np)


def _one_hot(table: Any, values: list[np.ndarray], xp: Any) -> Any:
    return xp.hstack([table[:, i, None] == own for i, own in enumerate(values)]).astype(np.float32)


@jax.jit(static_argnums=1)
def _present(table: Array, split: RowSplit) -> Array:
    """For each column, the labels that each device holds, up to one more than are allowed."""

    def distinct(axes: Axes, rows: Array) -> Array:
        own = jax.vmap(lambda column: jnp.unique(column, size=MOST_CATEGORIES + 1), 1)(rows)
        return lax.all_gather(own, axes, axis=1, tiled=True) if axes else own

    return on_shards(distinct, split, table)

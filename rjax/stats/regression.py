"""Linear probes, scored only on prefixes that they were not fitted to."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.numerics import linalg
from rjax.numerics.checks import Valid, require_scalar
from rjax.numerics.control import nan_unless
from rjax.numerics.display import show
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.numerics.whitening import whitening
from rjax.stats.prefixes import (
    FOLDS,
    Folds,
    checked_sequences,
    last_rows,
    make_folds,
    shared_positions,
)

RIDGE = 1e-4
_NOISE = 64  # in units of ε: a column that varies less than this about its size is constant


@pytree
class LinearProbe:
    """`r2` is 1 − error / variance, summed over the targets; it is NaN for a constant target.

    `predictions` are by probes that saw no row with the same prefix.
    """

    r2: Float[Array, ""]
    r2_by_target: Float[Array, " targets"]
    predictions: Float[Array, "sequences positions targets"]

    def __repr__(self) -> str:
        return show("LinearProbe", r2=self.r2, r2_by_target=self.r2_by_target)


def linear_probe(
    activations: ArrayLike,
    targets: ArrayLike,
    tokens: ArrayLike,
    *,
    ridge: ArrayLike = RIDGE,
    key: Array | None = None,
) -> LinearProbe:
    """One probe, without the controls that `probe` adds. Arrays and options are as for `probe`."""
    sequences = checked_sequences(tokens)
    positions = shared_positions({"activations": activations, "targets": targets}, sequences)
    folds, valid = make_folds(sequences, positions, key)
    features = last_rows("activations", activations, positions)
    columns = last_rows("targets", targets, positions)
    result = _linear_probe(features, columns, folds, ridge, valid & require_scalar("ridge", ridge))
    return LinearProbe(*result[:2], result[2].reshape(len(sequences), positions, -1))


def held_out_residuals(features: Array, columns: Array, folds: Folds, ridge: ArrayLike) -> Array:
    """`columns`, less their prediction from `features` by the other folds."""
    features = standardize(features, folds.weights)
    return across_folds(lambda weights: residuals(features, columns, weights, ridge), folds)


def across_folds(fit: Callable[[Array], Array], folds: Folds) -> Array:
    """Each row of `fit(weights)`, from the call in which that row's fold had weight 0."""

    def fill(fold: Array, result: Array) -> Array:
        unseen = folds.numbers == fold
        weights = jnp.where(unseen, 0, folds.weights)
        return jnp.where(unseen[:, None], fit(weights / weights.sum()), result)

    return lax.fori_loop(0, FOLDS, fill, jnp.zeros_like(jax.eval_shape(fit, folds.weights)))


def residuals(features: Array, columns: Array, weights: Array, ridge: ArrayLike) -> Array:
    features, columns = centre(features, weights), centre(columns, weights)
    weighted = (weights[:, None] * features).T
    root = whitening(matmul(weighted, features), jnp.asarray(ridge, features.dtype)).matrix
    return columns - matmul(features, matmul(root, matmul(root.T, matmul(weighted, columns))))


def centre(rows: Array, weights: Array) -> Array:
    rows = rows - lax.stop_gradient(rows[0])
    return rows - matmul(weights, rows) / weights.sum()


def variances(rows: Array, weights: Array) -> Array:
    """By column, and 0 for one that differs from a constant only by rounding."""
    variance = matmul(weights, centre(rows, weights) ** 2)
    noise = (_NOISE * linalg.epsilon(rows.dtype)) ** 2 * matmul(weights, rows**2)
    return jnp.where(variance <= noise, 0, variance)


def standardize(rows: Array, weights: Array) -> Array:
    deviations = linalg.safe_sqrt(variances(rows, weights))
    return centre(rows, weights) * linalg.safe_reciprocal(deviations)


def explained(error: Array, variance: Array) -> Array:
    return jnp.where(variance == 0, np.nan, 1 - error / linalg.nonzero(variance))


@jax.jit
def _linear_probe(
    features: Array, columns: Array, folds: Folds, ridge: ArrayLike, valid: Valid
) -> tuple[Array, Array, Array]:
    left = held_out_residuals(features, columns, folds, ridge)
    errors, spread = matmul(folds.weights, left**2), variances(columns, folds.weights)
    result = explained(errors.sum(), spread.sum()), explained(errors, spread), columns - left
    return nan_unless(valid, result)

"""Linear probes, scored only on prefixes that they were not fitted to."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import Valid, require_scalar
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import nan_unless, stop_gradient
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.stats.prefixes import (
    FOLDS,
    Folds,
    checked_sequences,
    last_rows,
    make_folds,
    real_positions,
    shared_positions,
)

_RIDGES = np.logspace(-7, 4, 23)
_LEAST_IN_FLOAT32 = 6  # the place among them of 1e-4
_NOISE = 64  # in units of ε: a column that varies less than this about its size is constant


@pytree
class LinearProbe:
    """The held-out scores and predictions of one linear probe.

    Attributes:
        r2: 1 − error / variance, each summed over the targets; NaN if the targets are constant.
        r2_by_target: The same for each target alone.
        predictions: By probes that saw no row with the same prefix.
    """

    r2: Float[Array, ""]
    r2_by_target: Float[Array, " targets"]
    predictions: Float[Array, "sequences positions targets"]

    __repr__ = showing("r2", "r2_by_target")


def linear_probe(
    activations: ArrayLike,
    targets: ArrayLike,
    tokens: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    key: Array | None = None,
) -> LinearProbe:
    """Score one cross-validated linear probe, without the controls that `probe` adds.

    Args:
        activations, targets: (sequences, positions, width), or (sequences, width) for the last
            position alone.
        tokens: (sequences, length). Rows that follow equal prefixes share a fold, and count once.
        mask, ridge, key: As for `probe`.

    Returns:
        A `LinearProbe`: the held-out `r2`, `r2_by_target` and `predictions`.

    Example:
        >>> import numpy as np, rjax
        >>> layer = np.random.default_rng(0).normal(size=(49, 2))
        >>> fit = rjax.stats.linear_probe(layer, 3 * layer + 1, np.arange(49)[:, None])
        >>> print(f"{fit.r2:.2f}")
        1.00
    """
    sequences = checked_sequences(tokens)
    positions = shared_positions({"activations": activations, "targets": targets}, sequences)
    real, valid = real_positions(sequences, mask)
    features = last_rows("activations", activations, positions, real)
    columns = last_rows("targets", targets, positions, real)
    folds, enough = make_folds(sequences, real, features, columns, key)
    valid &= enough & checked_ridge(ridge)
    r2, by_target, predictions = _linear_probe(features, columns, folds, ridge, valid)
    return LinearProbe(r2, by_target, predictions.reshape(len(sequences), positions, -1))


def checked_ridge(ridge: ArrayLike | None) -> Valid:
    return ridge is None or require_scalar("ridge", ridge)


def held_out_residuals(
    features: Array, columns: Array, folds: Folds, ridge: ArrayLike | None
) -> Array:
    """Return `columns` less their prediction from `features`, fitted on the other folds."""
    features = standardize(features, folds.weights)
    return across_folds(lambda seen: residuals(features, columns, seen, ridge), folds)


def across_folds(fit: Callable[[Array], Array], folds: Folds) -> Array:
    """Call `fit(seen)` once for each fold, and take each row from the call that left it out.

    `seen` has the weight of each row, in units of one prefix.
    """

    def fill(fold: Array, result: Array) -> Array:
        unseen = folds.numbers == fold
        seen = jnp.where(unseen, 0, folds.weights * folds.prefixes)
        return jnp.where(unseen[:, None], fit(seen), result)

    return lax.fori_loop(0, FOLDS, fill, jnp.zeros_like(jax.eval_shape(fit, folds.weights)))


def residuals(features: Array, columns: Array, seen: Array, ridge: ArrayLike | None) -> Array:
    """Fit a ridge regression to the `seen` rows, and return its residuals on all rows."""
    count = seen.sum()
    features, columns = center(features, seen), center(columns, seen)
    weighted = features.T * (seen / count)
    covariance, cross = matmul(weighted, features), matmul(weighted, columns)
    values, vectors = factorize.eigh(covariance)
    values = jnp.maximum(values, 0)
    if ridge is None:
        moments = matmul(vectors.T, cross) ** 2, matmul(seen / count, columns**2)
        ridge = best_ridges(values, *lax.stop_gradient(moments), count)

    def solve(_: Any, right: Array) -> Array:
        return matmul(vectors, matmul(vectors.T, right) / (values[:, None] + ridge))

    coefficients = lax.custom_linear_solve(
        lambda b: matmul(covariance, b) + ridge * b, cross, solve, symmetric=True
    )
    return columns - matmul(features, coefficients)


def best_ridges(values: Array, squares: Array, variances: Array, count: Array) -> Array:
    """Choose a ridge for each target by generalised cross-validation.

    `values` are the eigenvalues of the features' correlations, and `squares` each target's squared
    covariance with each eigenvector. With one small ridge for all, a layer that holds little
    overfits and scores far below 0, which would make the controls look worse than they are.
    """
    is_coarse = values.dtype == np.float32
    ridges = _RIDGES[_LEAST_IN_FLOAT32 * is_coarse :, None].astype(values.dtype)
    errors = variances - matmul((values + 2 * ridges) / (values + ridges) ** 2, squares)
    errors = xp.maximum(errors, 0) + max(_NOISE * linalg.epsilon(values.dtype), 1e-10) * variances
    spare = count - 1 - (values / (values + ridges)).sum(1, keepdims=True)
    best = xp.where(spare > 1, errors / spare**2, np.inf).argmin(0)
    return xp.asarray(ridges)[xp.where(spare[-1] > 1, best, -1), 0]


def center(rows: Array, weights: Array) -> Array:
    rows = rows - stop_gradient(rows[0])
    return rows - matmul(weights, rows) / weights.sum()


def variances(rows: Array, weights: Array) -> Array:
    """Return each column's variance, or 0 if it differs from a constant only by rounding."""
    variance = matmul(weights, center(rows, weights) ** 2)
    noise = (_NOISE * linalg.epsilon(rows.dtype)) ** 2 * matmul(weights, rows**2)
    return xp.where(variance <= noise, 0, variance)


def standardize(rows: Array, weights: Array) -> Array:
    deviations = linalg.safe_sqrt(variances(rows, weights))
    return center(rows, weights) * linalg.safe_reciprocal(deviations)


def explained(error: Array, variance: Array) -> Array:
    return jnp.where(variance == 0, np.nan, 1 - error / linalg.nonzero(variance))


@jax.jit
def _linear_probe(
    features: Array, columns: Array, folds: Folds, ridge: ArrayLike | None, valid: Valid
) -> tuple[Array, Array, Array]:
    left = held_out_residuals(features, columns, folds, ridge)
    errors, spread = matmul(folds.weights, left**2), variances(columns, folds.weights)
    result = explained(errors.sum(), spread.sum()), explained(errors, spread), columns - left
    return nan_unless(valid, result)

"""Kernel ridge regression, with its bandwidth and ridge chosen by leaving rows out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.rows import Rows
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, scatter, xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.grids import map_grid
from rjax.numerics.hashing import first_copies
from rjax.numerics.linalg import matmul
from rjax.routing.options import Options
from rjax.routing.whitened import WhitenedView, whiten_as
from rjax.solvers.dual import DualView
from rjax.solvers.interface import COARSEST_NOISE, Relative
from rjax.solvers.primal import FeatureRows
from rjax.stats.regression import center

_FOLDS = 3
_STEPS = (2.5, 1.7, 1.3)  # the bandwidth may move by each factor in turn
# From what float32 resolves, up to a ridge that amounts to fitting nothing.
_RIDGES = np.append(np.geomspace(3e-5, 3, 11), 1e3)


class Regression(NamedTuple):
    """`residuals` are the targets less their prediction by rows that do not depend on them."""

    view: WhitenedView
    targets: Array
    residuals: Array

    def __call__(self, rows: ArrayLike) -> Array:
        return _predict(self.view, self.targets, rows)


def regress(
    options: Options, given: Rows, role: str, targets: Array, units: Array | None
) -> Regression:
    """The best fit to (N, t) `targets` among multiples of the bandwidth of this role's kernel.

    Rows are left out one at a time or, if only whole `units` are independent, a third at a time.
    """
    kernel, dtype, weights = options.kernels[role], given.dtype, given.all_shares()
    folds = None if units is None else _folds(units, weights)

    def whiten(scale: ArrayLike, rho: ArrayLike, rows: Rows = given) -> WhitenedView:
        scale, rho = (xp.asarray(value, dtype) for value in (scale, rho))
        return whiten_as(rows, options.using(role, kernel.widened(scale), Relative(rho)), role)

    def errors_at(scale: ArrayLike) -> Array:
        view = whiten(scale, 1.0)  # so that λ is tr C
        ridges = view.diagnostics.ridge * _RIDGES.astype(dtype)
        if folds is None:
            errors = _row_errors(view.form, view.weights, ridges, targets)
        else:
            errors = _fold_errors(view.features, view.weights, ridges, targets, folds)
        resolved = 1.01 * view.view.form.noise < COARSEST_NOISE * _RIDGES.astype(dtype)
        return xp.where(resolved, errors, np.inf)

    scale, errors = xp.ones((), dtype), errors_at(1.0)
    for step in _STEPS if kernel.has_bandwidth else ():
        scales = xp.stack([scale, scale / step, scale * step])
        tried = xp.stack([errors, *map(errors_at, scales[1:])])
        best = xp.argmin(tried.min(1))
        scale, errors = scales[best], tried[best]
    rho = xp.asarray(_RIDGES, dtype)[xp.argmin(errors)]
    view = whiten(scale, rho)
    if folds is None:
        return Regression(view, targets, _residuals(view.form, view.weights, targets))
    residuals = targets
    for fold in range(_FOLDS):
        others = whiten(scale, rho, given.but(weights=weights * (folds != fold)))
        residuals = residuals - (folds == fold)[:, None] * _predict(
            others, targets, given.views[role]
        )
    return Regression(view, targets, residuals)


def _predict(view: WhitenedView, targets: Array, rows: ArrayLike) -> Array:
    return matmul(view.weights, targets) + view.predict(targets, rows)


@compiled()
def _folds(units: Array, weights: Array) -> Array:
    """Runs of units, of about equal weight."""
    codes = first_copies(units, xp.ones(len(units), bool))
    totals = scatter(xp.zeros_like(weights), codes, weights / weights.sum(), add=True)
    middles = xp.cumsum(totals) - totals / 2
    return xp.minimum(middles * _FOLDS, _FOLDS - 1).astype(np.int32)[codes]


def _each(function: Callable[[Array], Array], values: Array) -> Array:
    return map_grid(lambda place: function(values[place]), values.shape, 1, recompute=False)


@compiled()
def _fold_errors(
    features: Array, weights: Array, ridges: Array, targets: Array, folds: Array
) -> Array:
    """The mean squared residual at each ridge, from one eigendecomposition for each fold."""
    features = features * linalg.safe_reciprocal(linalg.safe_sqrt(weights))[:, None]

    def errors(fold: Array) -> Array:
        seen = weights * (folds != fold)
        rows, columns = center(features, seen), center(targets, seen)
        weighted = rows.T * (seen / seen.sum())
        variances, vectors = factorize.eigh(matmul(weighted, rows))
        rows, projected = matmul(rows, vectors), matmul(vectors.T, matmul(weighted, columns))

        def error(ridge: Array) -> Array:
            gains = linalg.safe_reciprocal(xp.maximum(variances, 0) + ridge)
            left = columns - matmul(rows, gains[:, None] * projected)
            return matmul(weights - seen, xp.sum(left**2, 1))

        return _each(error, ridges)

    return stop_gradient(_each(errors, xp.arange(_FOLDS)).sum(0))


@compiled()
def _row_errors(
    form: DualView | FeatureRows, weights: Array, ridges: Array, targets: Array
) -> Array:
    """The mean squared leave-one-out residual at each ridge, from one eigendecomposition."""
    features, variances = form.principal_features()
    columns = linalg.safe_sqrt(weights)[:, None] * (targets - matmul(weights, targets))
    projected = matmul(features.T, columns)

    def error(ridge: Array) -> Array:
        gains = linalg.safe_reciprocal(variances + ridge)
        left = columns - matmul(features, gains[:, None] * projected)
        return xp.sum(_left_out(left, weights + matmul(features**2, gains)) ** 2)

    return stop_gradient(_each(error, ridges))


@compiled()
def _residuals(form: DualView | FeatureRows, weights: Array, targets: Array) -> Array:
    root = linalg.safe_sqrt(weights)[:, None]
    columns = root * (targets - matmul(weights, targets))
    left = _left_out(columns - form.project(columns), weights + form.leverages())
    return left * linalg.safe_reciprocal(root)


def _left_out(residuals: Array, leverages: Array) -> Array:
    return residuals / xp.maximum(1 - leverages, linalg.epsilon(leverages.dtype))[:, None]

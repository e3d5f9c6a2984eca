"""Kernel ridge regression, with its bandwidth and ridge chosen by leaving out each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rjax.kernels.bandwidths import has_bandwidth, widened
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.routing.options import Options
from rjax.routing.whitened import WhitenedView
from rjax.solvers.gram_view import GramView
from rjax.solvers.primal import FeatureRows
from rjax.solvers.ridge import Relative

_STEPS = (2.5, 1.7, 1.3)  # the bandwidth may move by each factor in turn
# From what float32 resolves, up to a ridge that amounts to fitting nothing.
_RIDGES = np.append(np.geomspace(3e-5, 3, 11), 1e3)


class Regression(NamedTuple):
    """`residuals` are the targets less their prediction by all the other rows."""

    view: WhitenedView
    targets: Array
    residuals: Array

    def __call__(self, rows: ArrayLike) -> Array:
        return matmul(self.view.weights, self.targets) + self.view.predict(self.targets, rows)


def regress(options: Options, role: str, rows: Array, targets: Array) -> Regression:
    """The best fit to (N, t) `targets` among multiples of the bandwidth of this role's kernel."""
    kernel = options.kernels[role]

    def whiten(scale: ArrayLike, rho: ArrayLike) -> WhitenedView:
        scale, rho = (jnp.asarray(value, options.dtype) for value in (scale, rho))
        chosen = widened(kernel, scale)
        return options.using(role, kernel=chosen, ridge=Relative(rho)).whiten(role, rows)

    def errors_at(scale: ArrayLike) -> Array:
        view = whiten(scale, 1.0)  # so that λ is tr C
        return _errors(view.form, view.weights, view.diagnostics.ridge, targets)

    scale, errors = jnp.ones((), options.dtype), errors_at(1.0)
    for step in _STEPS if has_bandwidth(kernel) else ():
        scales = jnp.stack([scale, scale / step, scale * step])
        tried = jnp.stack([errors, *map(errors_at, scales[1:])])
        best = jnp.argmin(tried.min(1))
        scale, errors = scales[best], tried[best]
    view = whiten(scale, jnp.asarray(_RIDGES)[jnp.argmin(errors)])
    return Regression(view, targets, _residuals(view.form, view.weights, targets))


@jax.jit
def _errors(form: GramView | FeatureRows, weights: Array, trace: Array, targets: Array) -> Array:
    """The mean squared leave-one-out residual at each ridge, from one eigendecomposition."""
    features, variances = form.principal_features()
    columns = linalg.safe_sqrt(weights)[:, None] * (targets - matmul(weights, targets))
    projected = matmul(features.T, columns)

    def error(ridge: Array) -> Array:
        gains = linalg.safe_reciprocal(variances + ridge)
        left = columns - matmul(features, gains[:, None] * projected)
        return jnp.sum(_left_out(left, weights + matmul(features**2, gains)) ** 2)

    return lax.stop_gradient(lax.map(error, trace * _RIDGES.astype(weights.dtype)))


@jax.jit
def _residuals(form: GramView | FeatureRows, weights: Array, targets: Array) -> Array:
    root = linalg.safe_sqrt(weights)[:, None]
    columns = root * (targets - matmul(weights, targets))
    left = _left_out(columns - form.project(columns), weights + form.leverages())
    return left * linalg.safe_reciprocal(root)


def _left_out(residuals: Array, leverages: Array) -> Array:
    return residuals / jnp.maximum(1 - leverages, linalg.epsilon(leverages.dtype))[:, None]

"""Squared distances between rows, their median, and the Gaussian of them, at full precision."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics import backend
from rjax.numerics.backend import on_host, xp
from rjax.numerics.batches import pairwise
from rjax.numerics.derivatives import CustomJVP, stop_gradient
from rjax.numerics.linalg import matmul, squared_norms
from rjax.numerics.median import MIDDLE, middle_distance

# ‖a‖² + ‖b‖² − 2a·b errs by about ε‖a‖². Past this many squared bandwidths, that shows in R.
FAR = 128.0
_NARROW = 4  # up to this width, differences are as quick as a product, and more exact
_CACHED = 2**16  # numbers at a time, so that several passes stay in the cache


@CustomJVP
def squared_distances(a: Array, b: Array, far: float | Array) -> Array:
    """Squared distances; by differences if both sides have a row with a squared norm over `far`."""
    if a.shape[1] <= _NARROW:
        return _by_products(a, b)
    by_differences = functools.partial(pairwise, lambda a, b: squared_norms(a - b))
    is_far = xp.minimum(squared_norms(a).max(initial=0), squared_norms(b).max()) > far
    return backend.run_if(is_far, by_differences, a, b, otherwise=_by_products(a, b))


def _by_products(a: Array, b: Array) -> Array:
    if a.shape[1] <= _NARROW:
        return functools.reduce(xp.add, ((a[:, i, None] - b[:, i]) ** 2 for i in range(a.shape[1])))
    own, others = squared_norms(a), squared_norms(b)
    if not on_host():
        return jnp.maximum(own[:, None] + others - 2 * matmul(a, b.T), 0)
    # The norms ride in the product, which spares NumPy two passes over it.
    left = xp.column_stack([a, own, xp.ones_like(own)])
    squared = matmul(left, xp.column_stack([-2 * b, xp.ones_like(others), others]).T)
    # Only rounding is negative, and `abs` is six times as quick as `maximum`.
    return np.abs(squared, out=squared)  # pyright: ignore[reportCallIssue, reportArgumentType]


@squared_distances.defjvp
def _squared_distances_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (a, b, far), (da, db, _) = primals, tangents
    own = jnp.sum(a * da, 1)[:, None] + jnp.sum(b * db, 1)
    return squared_distances(a, b, far), 2 * (own - matmul(da, b.T) - matmul(a, db.T))


def gaussian_less_one(squared: Array) -> Array:
    if not on_host() or squared.dtype != np.float32 or squared.ndim != 2:
        return xp.expm1(-0.5 * squared)
    # NumPy vectorises expm1 only with AVX-512. e⁻²ᵗ − 1 = −2 tanh t / (1 + tanh t) is as exact.
    found, step = np.empty_like(squared), max(1, _CACHED // max(1, squared.shape[1]))
    for start in range(0, len(squared), step):
        part = np.multiply(squared[start : start + step], 0.25, out=found[start : start + step])
        np.tanh(part, out=part)
        part /= -0.5 * part - 0.5
    return found  # pyright: ignore[reportReturnType]


def median_distance(rows: Array, weights: Array) -> Array:
    fixed = stop_gradient(rows)
    squared, near = _by_products(fixed, fixed), squared_norms(fixed).max() / FAR
    # In tight clusters far from the mean, the middle distances have to be taken by differences.
    blurred = xp.sum(xp.where(squared < near, weights, 0)) > MIDDLE[0] * weights.sum()
    if not on_host() or blurred:
        squared = squared_distances(rows, rows, xp.where(blurred, 0, np.inf))
    return middle_distance(squared, weights)

"""Distances between rows, by a matrix product where that is accurate."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from rjax.numerics.batches import pairwise
from rjax.numerics.control import run_if
from rjax.numerics.linalg import matmul

# ‖a‖² + ‖b‖² − 2a·b errs by about ε‖a‖². Past this many squared bandwidths, that shows in R.
FAR = 128.0
_NARROW = 4  # up to this width, differences are as quick as a product, and more exact


def squared_norms(rows: Array) -> Array:
    return jnp.sum(rows * rows, axis=-1)


def _by_products(a: Array, b: Array) -> Array:
    return jnp.maximum(squared_norms(a)[:, None] + squared_norms(b) - 2 * matmul(a, b.T), 0)


def _by_differences(a: Array, b: Array) -> Array:
    return pairwise(lambda row, other: squared_norms(row - other), a, b)


@jax.custom_jvp
def squared_distances(a: Array, b: Array, far: float | Array) -> Array:
    """Squared distances; by differences if both sides have a row with a squared norm over `far`."""
    if a.shape[1] <= _NARROW:
        return functools.reduce(
            jnp.add, [(a[:, i, None] - b[:, i]) ** 2 for i in range(a.shape[1])]
        )
    reach = jnp.minimum(squared_norms(a).max(initial=0), squared_norms(b).max())
    return run_if(reach > far, _by_differences, a, b, otherwise=_by_products(a, b))


@squared_distances.defjvp
def _squared_distances_jvp(
    primals: tuple[Array, Array, float], tangents: tuple[Array, Array, float]
) -> tuple[Array, Array]:
    (a, b, far), (da, db, _) = primals, tangents
    own = jnp.sum(a * da, 1)[:, None] + jnp.sum(b * db, 1)
    return squared_distances(a, b, far), 2 * (own - matmul(da, b.T) - matmul(a, db.T))


def mismatches(a: Array, b: Array) -> Array:
    """The number of columns in which two rows of labels differ."""
    with jax.numpy_dtype_promotion("standard"):
        return pairwise(lambda row, other: jnp.sum(row != other, dtype=jnp.int32), a, b)

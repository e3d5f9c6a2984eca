"""A few numbers that tell whether an array is the one that was fitted, in the same order."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.batches import Batch, sum_batches

_PROJECTIONS = 8
# Not a hash of the bits: recomputing activations in another program changes their last digits.
_TOLERANCE = 1e-4


def fingerprint(sample: Sample) -> Array:
    """Pseudo-random projections of the centred rows, then their root mean square size."""
    means = sample.column_means()
    columns = _noise(jnp.arange(len(means)) + (1 << 30), sample.dtype)

    def project(batch: Batch) -> tuple[Array, Array]:
        mixed = linalg.matmul(batch.rows.astype(sample.dtype) - means, columns)
        mixed = jnp.sqrt(batch.weights)[:, None] * mixed
        return jnp.sum(mixed * _noise(batch.index, sample.dtype), 0), jnp.sum(mixed**2)

    projections, squares = sum_batches(project, sample.data, sample.weights, sample.dtype)
    level = linalg.matmul(means, columns[:, 0])
    size = jnp.sqrt(squares / _PROJECTIONS)
    return lax.stop_gradient(jnp.concatenate([projections, level[None], size[None]]))


def matches(first: Array, second: Array) -> Array:
    allowed = _TOLERANCE * (first[-1] + jnp.abs(first))
    return jnp.all(jnp.abs(first - second) <= allowed)


def _noise(index: Array, dtype: np.dtype) -> Array:
    """Values in [−1, 1) for each index. Saved files rely on them, so they avoid JAX's generator."""
    state = index.astype(jnp.uint32)[:, None] * _PROJECTIONS + np.arange(_PROJECTIONS, dtype="u4")
    state = state + (index.astype(jnp.uint32)[:, None] >> 29) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        state = (state ^ (state >> 15)) * np.uint32(multiplier)
    return (state >> 8).astype(dtype) / 2**23 - 1

"""How many landmarks a view gets, and where they lie."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels import distances, subsample
from rjax.kernels.base import BaseKernel
from rjax.kernels.radial import RBF, Radial
from rjax.kernels.rescaled import Affine, Wrapper
from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul

MOST_BY_DEFAULT = 1024
_ROWS_EACH = 8
_NEAR_TIE = 1.001
_OUTLYING = 7.0  # times the usual squared distance to the nearest landmark


def default_count(kernel: BaseKernel, width: int) -> int:
    """For an RBF, enough for the cubics of a narrow view. The width says little of others."""
    while isinstance(kernel, Wrapper):
        kernel = kernel.kernel
    if not isinstance(kernel, RBF):
        return MOST_BY_DEFAULT
    cubics = math.comb(width + 3, 3)
    wanted = min(max(cubics, 128), max(512, 128 + 64 * math.sqrt(width) / 3))
    return min(64 * math.ceil(wanted / 64), MOST_BY_DEFAULT)


def choose(kernel: BaseKernel, sample: Sample, count: int, key: Array) -> Array:
    """`count` landmarks for a fitted kernel. They do not depend on its bandwidth."""
    if count >= len(sample):
        if sample.weights is None:
            return sample.data
        return jnp.where(sample.weights[:, None] > 0, sample.data, sample.anchor())
    drawn = sample.take(subsample.at_random(sample, count, key))
    maps = []
    while isinstance(kernel, Affine):
        maps, kernel = [*maps, kernel], kernel.kernel
    if not isinstance(kernel, Radial):
        return drawn

    def in_bandwidths(rows: Array) -> Array:
        for step in maps:
            rows = step.apply(rows, sample.dtype)
        return lax.stop_gradient(rows / linalg.unit_of(jnp.asarray(kernel.bandwidth, sample.dtype)))

    index, weights = subsample.by_radius(sample, _ROWS_EACH * count)
    rows, drawn = sample.take(index).astype(sample.dtype), drawn.astype(sample.dtype)
    squared = distances.squared_distances(in_bandwidths(rows), in_bandwidths(drawn), kernel.far)
    return _centroids(drawn, rows, weights, squared)


def _centroids(landmarks: Array, rows: Array, weights: Array, squared: Array) -> Array:
    """One step of k-means. A mean of neighbours has less noise than a row, and so explains more."""
    # Ties go to the first landmark, and weights in coarse steps, so that rounding decides nothing
    # and a small change in the data moves the landmarks smoothly.
    least = squared.min(1)
    nearest = jnp.argmax(squared <= _NEAR_TIE * least[:, None], 1)
    relative = weights * jnp.count_nonzero(weights).astype(weights.dtype) / weights.sum()
    steps = jnp.where(
        (weights > 0) & ~_outliers(least, weights), linalg.unit_of(relative * math.sqrt(2)), 0
    )
    members = jax.nn.one_hot(nearest, len(landmarks), dtype=steps.dtype).T * steps
    pull = matmul(members, rows - landmarks[nearest])
    return landmarks + pull / (1 + members.sum(1, keepdims=True))


def _outliers(least: Array, weights: Array) -> Array:
    """Rows so far from every landmark that they would drag one away from its neighbours."""
    # They hardly move a mean of fourth roots, and it needs no sort as a median would.
    usual = jnp.mean(jnp.sqrt(jnp.sqrt(least)), where=weights > 0) ** 4
    return least > _OUTLYING * usual

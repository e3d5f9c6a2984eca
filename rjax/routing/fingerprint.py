"""A few numbers that tell whether an array is the one that was fitted, in the same order."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.batches import Batch, light_batch_rows, sum_batches
from rjax.numerics.collectives import Axes
from rjax.numerics.scramble import scrambled
from rjax.numerics.shards import find_split, on_shards

_PROJECTIONS = 8
# Not a hash of the bits: recomputing activations in another program changes their last digits.
_TOLERANCE = 1e-4


def fingerprint(sample: Sample) -> Array:
    """Pseudo-random projections of the centred rows, then their root mean square size."""
    if sample.axes:
        return _fingerprint(sample)

    def on_part(axes: Axes, rows: tuple[Array, Array | None]) -> Array:
        return _fingerprint(dataclasses.replace(sample, data=rows[0], weights=rows[1], axes=axes))

    rows = sample.data, sample.weights
    return on_shards(on_part, find_split(rows), rows)


def _fingerprint(sample: Sample) -> Array:
    means = sample.column_means()
    columns = scrambled(-1 - jnp.arange(len(means)), _PROJECTIONS, sample.dtype)

    def project(batch: Batch) -> tuple[Array, Array]:
        mixed = linalg.matmul(batch.rows.astype(sample.dtype) - means, columns)
        mixed = jnp.sqrt(batch.weights)[:, None] * mixed
        noise = scrambled(batch.positions, _PROJECTIONS, sample.dtype)
        return jnp.sum(mixed * noise, 0), jnp.sum(mixed**2)

    projections, squares = sum_batches(
        project,
        sample.data,
        sample.weights,
        sample.dtype,
        sample.axes,
        light_batch_rows(sample.data),
    )
    level = linalg.matmul(means, columns[:, 0])
    size = jnp.sqrt(squares / _PROJECTIONS)
    return lax.stop_gradient(jnp.concatenate([projections, level[None], size[None]]))


def matches(first: Array, second: Array) -> Array:
    allowed = _TOLERANCE * (first[-1] + jnp.abs(first))
    return jnp.all(jnp.abs(first - second) <= allowed)

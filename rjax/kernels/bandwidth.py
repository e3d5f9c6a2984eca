"""The median of the non-zero distances between rows."""

import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels import distances, subsample
from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.control import run_if

MEDIAN_ROWS = 1024


def median_distance(sample: Sample) -> Array:
    """The median Euclidean distance of a centred sample, or 1 if all its rows are equal."""
    index, weights = subsample.by_radius(sample, MEDIAN_ROWS)
    rows = sample.take(index)
    frozen = lax.stop_gradient(rows)
    pair_weights = _pair_weights(index, weights)

    def lengths(points: Array, pairs: Array) -> Array:
        first, second = jnp.divmod(pairs, len(points))
        return linalg.safe_sqrt(distances.squared_norms(points[first] - points[second]))

    def exactly(points: Array) -> Array:
        return _middle_entries(distances.by_differences(points, points), pair_weights)

    pairs = _middle_entries(distances.by_products(frozen, frozen), pair_weights)
    typical = jnp.sum(weights * distances.squared_norms(frozen)) / weights.sum()
    blurred = typical > distances.FAR * lengths(frozen, pairs)[0] ** 2
    pairs = run_if(blurred, exactly, frozen, otherwise=pairs)
    return linalg.nonzero(lengths(rows, pairs).mean())


def median_mismatches(sample: Sample) -> Array:
    """The median Hamming distance, or 1 if all rows are equal."""
    index, weights = subsample.by_radius(sample, MEDIAN_ROWS)
    rows = sample.take(index)
    counts = distances.mismatches(rows, rows).astype(sample.dtype)
    middle = _middle_entries(counts, _pair_weights(index, weights))
    return linalg.nonzero(counts.ravel()[middle].mean())


def _pair_weights(index: Array, weights: Array) -> Array:
    return jnp.where(index[:, None] != index, weights[:, None] * weights, 0)


def _middle_entries(values: Array, weights: Array) -> Array:
    """Flat positions of the lower and upper weighted median of non-negative values.

    Such floats are ordered like their bits, and bisecting on those is far quicker than a sort.
    """
    width = 8 * values.dtype.itemsize
    integer = jnp.dtype(f"int{width}")
    bits, top = lax.bitcast_convert_type(jnp.abs(values), integer), jnp.iinfo(integer).max
    half, slack = weights.sum() / 2, 16 * linalg.epsilon(values.dtype)

    def mass_below(bound: Array) -> Array:
        return jnp.sum(jnp.where(bits < bound, weights, 0))

    def set_bit(step: Array, found: Array) -> Array:
        trial = found | (jnp.ones((), integer) << (width - 2 - step).astype(integer))
        return jnp.where(mass_below(trial) < half * (1 - slack), trial, found)

    def first_from(bound: Array) -> Array:
        return jnp.argmin(jnp.where((bits >= bound) & (weights > 0), bits, top))

    lower = lax.fori_loop(0, width - 1, set_bit, jnp.zeros((), integer))
    upper = jnp.where(mass_below(lower + 1) > half * (1 + slack), lower, lower + 1)
    return jnp.stack([first_from(lower), first_from(upper)])

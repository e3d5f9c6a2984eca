"""The median of the non-zero distances between rows."""

import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels import distances, subsample
from rjax.kernels.sample import Sample
from rjax.numerics import linalg

MEDIAN_ROWS = 1024


def median_distance(sample: Sample) -> Array:
    """The median Euclidean distance of a centred sample, or 1 if all its rows are equal."""
    index, weights = subsample.by_radius(sample, MEDIAN_ROWS)
    rows = sample.take(index)
    frozen = lax.stop_gradient(rows)
    pair_weights = _pair_weights(index, weights)
    typical = jnp.sum(weights * distances.squared_norms(frozen)) / weights.sum()

    def search(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, carefully, _ = state
        squared = distances.squared_distances(frozen, frozen, jnp.where(carefully, 0, jnp.inf))
        pairs = _middle_entries(squared, pair_weights)
        # Tight clusters far from the mean: look once more, with distances by differences.
        blurred = typical > distances.FAR * squared.ravel()[pairs[0]]
        return pairs, blurred, blurred & ~carefully

    start = (jnp.zeros(2, jnp.int32), jnp.array(False), jnp.array(True))
    first, second = jnp.divmod(lax.while_loop(lambda state: state[2], search, start)[0], len(rows))
    lengths = linalg.safe_sqrt(distances.squared_norms(rows[first] - rows[second]))
    return linalg.nonzero(lengths.mean())


def median_mismatches(sample: Sample) -> Array:
    """The median Hamming distance, or 1 if all rows are equal."""
    index, weights = subsample.by_radius(sample, MEDIAN_ROWS)
    rows = sample.take(index)
    counts = distances.mismatches(rows, rows).astype(sample.dtype)
    middle = _middle_entries(counts, _pair_weights(index, weights))
    return linalg.nonzero(counts.ravel()[middle].mean())


def _pair_weights(index: Array, weights: Array) -> Array:
    # In units of the lightest row, equal weights are whole numbers and their sums are exact.
    lightest = jnp.min(jnp.where(weights > 0, weights, jnp.inf))
    weights = weights / jnp.maximum(lightest, weights.max() / 4096)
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

    lower = lax.fori_loop(0, width - 1, set_bit, jnp.zeros((), integer))
    upper = jnp.where(mass_below(lower + 1) > half * (1 + slack), lower, lower + 1)
    candidates = (bits >= jnp.stack([lower, upper])[:, None, None]) & (weights > 0)
    candidates = jnp.where(candidates, bits, top)
    rows = jnp.argmin(candidates.min(2), 1)
    columns = jnp.argmin(candidates[jnp.arange(2), rows], 1)
    return (rows * len(values) + columns).astype(jnp.int32)

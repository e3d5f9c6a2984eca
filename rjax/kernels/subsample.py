"""Bounded sets of distinct rows that stand for a weighted sample."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels.sample import Sample, centered_rows
from rjax.numerics import linalg
from rjax.numerics.collectives import Axes, max_across, sum_across, sum_before, take_rows

_POOL_ROWS = 8192
_SUM_BITS = 48  # up to here, a float32 sum errs by far less than the 2³² at which integers wrap


def by_radius(sample: Sample, count: int) -> tuple[Array, Array]:
    """Positions and weights of rows at quantiles of the distance to the mean.

    Up to the size of the pool, the choice does not depend on the order of the rows.
    """
    offsets = np.random.RandomState(0).uniform(size=_POOL_ROWS).astype(sample.dtype)
    index, weights, order = _distinct_pool(sample, jnp.asarray(offsets))
    if len(index) <= count:
        return index, weights
    chosen, weights = _thin(weights[order], jnp.full(count, 0.5, sample.dtype))
    return index[order[chosen]], weights


def at_random(sample: Sample, count: int, key: Array) -> Array:
    """Positions of `count` rows, one from each stretch of equal weight.

    The choice does not change when the values move a little, so results stay differentiable.
    """
    # Drawn in one dtype, so that float32 and float64 choose the same rows.
    pool = max(_POOL_ROWS, 4 * count)
    offsets = jax.random.uniform(key, (count + pool,), jnp.float32, 0.01, 0.99).astype(sample.dtype)
    index, weights, _ = _distinct_pool(sample, offsets[count:])
    return index[_thin(weights, offsets[:count])[0]]


def _distinct_pool(sample: Sample, offsets: Array) -> tuple[Array, Array, Array]:
    """Up to len(offsets) positions; their weights, equal rows merged; their order by radius."""
    dtype, size, axes = sample.dtype, len(offsets), sample.axes
    given = _relative_weights(sample)
    if len(sample) <= size:
        index = jnp.arange(len(sample), dtype=jnp.int32)
        weights = jnp.ones(len(sample), dtype) if given is None else take_rows(given, index, axes)
    else:
        weights = jnp.ones(size, dtype)
        if given is None:
            index = jnp.minimum(_levels(offsets) * len(sample), len(sample) - 1).astype(jnp.int32)
        else:
            index = _row_quantiles(given, _levels(offsets), len(sample), axes)
    weights = weights / weights.sum()

    rows = take_rows(lax.stop_gradient(sample.data), index, axes)
    centered = centered_rows(lax.stop_gradient(sample.ranking(rows, weights)), weights)
    tie_break = np.cos(np.arange(1, rows.shape[1] + 1) ** 2.0).astype(dtype)
    order = jnp.lexsort((weights == 0, jnp.sum(centered * tie_break, 1), jnp.sum(centered**2, 1)))

    ranked = rows[order]
    is_new = jnp.any(ranked != jnp.roll(ranked, 1, 0), 1)
    first = lax.cummax(jnp.where(is_new, jnp.arange(len(rows)), 0))
    return index, jnp.zeros_like(weights).at[order[first]].add(weights[order]), order


def _relative_weights(sample: Sample) -> Array | None:
    """The weights, below 2. A power of two divides exactly, however a compiler goes about it."""
    weights = sample.weights if sample.given_weights is None else sample.given_weights
    if weights is None:
        return None
    weights = lax.stop_gradient(weights).astype(sample.dtype)
    return weights / linalg.unit_of(max_across(weights.max(), sample.axes))


def _row_quantiles(weights: Array, levels: Array, rows: int, axes: Axes) -> Array:
    """`_quantiles` among all `rows`. Whole numbers add up to the same in any order."""
    ticks = jnp.ceil(weights * 2.0 ** min(30, _SUM_BITS - rows.bit_length()))
    sums = jnp.cumsum(ticks), jnp.cumsum(ticks.astype(jnp.uint32), dtype=jnp.uint32)
    rough, wrapped = (part + sum_before(part[-1], axes) for part in sums)
    # The integers have the low bits exactly, and the floats say how often those have wrapped.
    low = wrapped.astype(weights.dtype)
    cumulative = jnp.round((rough - low) / 2.0**32) * 2.0**32 + low
    below = jnp.searchsorted(cumulative, levels * max_across(cumulative[-1], axes))
    return sum_across(below.astype(jnp.int32), axes)


def _thin(weights: Array, offsets: Array) -> tuple[Array, Array]:
    """Choose len(offsets) positions: all of positive weight if they fit, else a weighted sample."""
    count, places = len(offsets), jnp.arange(len(offsets), dtype=weights.dtype)
    present = jnp.count_nonzero(weights).astype(weights.dtype)
    fits = present <= count
    # The cap keeps one much-repeated row from taking all the places.
    chance = jnp.where(fits, jnp.sign(weights), jnp.minimum(weights, 1 / count))
    each_once = (jnp.minimum(places, present - 1) + 0.5) / present
    chosen = _quantiles(chance, jnp.where(fits, each_once, _levels(offsets)))
    return chosen, jnp.where(places < present, weights[chosen] / linalg.nonzero(chance[chosen]), 0)


def _levels(offsets: Array) -> Array:
    return (jnp.arange(len(offsets), dtype=offsets.dtype) + offsets) / len(offsets)


def _quantiles(weights: Array, levels: Array) -> Array:
    cumulative = jnp.cumsum(weights)
    return jnp.searchsorted(cumulative, levels * cumulative[-1]).astype(jnp.int32)

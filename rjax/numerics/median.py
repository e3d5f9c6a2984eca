"""The median distance between rows, taken as the mean of the middle 2% of the distances.

A plain median is one pair's distance, so its gradient would jump from pair to pair.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.backend import on_host, xp

MIDDLE = (0.49, 0.51)


def middle_distance(squared: Array, weights: Array) -> Array:
    """From squared distances and their weights. It is 1 where there is no distance to go by."""
    mean = _by_buckets if on_host() else _by_bisection
    return linalg.nonzero(mean(squared.ravel(), weights.ravel()))


def _by_buckets(squared: Array, weights: Array) -> Array:
    """Floats that are not negative are ordered like their bits, so only a few need sorting."""
    width = 8 * squared.dtype.itemsize
    buckets = (np.asarray(squared).view(f"uint{width}") >> (width - 16)).astype(np.uint16)
    through = np.cumsum(np.bincount(buckets, weights))
    low, high = np.multiply(MIDDLE, through[-1])
    first, last = np.searchsorted(through, [low, high])
    near = np.flatnonzero((buckets >= first) & (buckets <= last))
    near = near[np.argsort(squared[near])]
    mass = np.cumsum(weights[near], dtype=float) + (through[first - 1] if first else 0)
    shares = np.diff(np.clip(mass, low, high), prepend=low)
    return xp.asarray(np.sum(shares * np.sqrt(squared[near])) / (high - low or 1), squared.dtype)


def _by_bisection(squared: Array, weights: Array) -> Array:
    """XLA bisects on the bits faster than it sorts. The pairs at each end count in part."""
    width = 8 * squared.dtype.itemsize
    integer, levels = np.dtype(f"int{width}"), jnp.asarray(MIDDLE, squared.dtype) * weights.sum()
    fixed, mass, wanted = lax.stop_gradient((squared, weights, levels))

    def set_bit(step: Array, found: Array) -> Array:
        trial = found | (jnp.ones((), integer) << (width - 2 - step).astype(integer))
        below = [jnp.sum(jnp.where(fixed < end, mass, 0)) for end in trial.view(fixed.dtype)]
        return jnp.where(jnp.stack(below) < wanted, trial, found)

    ends = lax.fori_loop(0, width - 1, set_bit, jnp.zeros(2, integer)).view(fixed.dtype)
    distances = linalg.safe_sqrt(squared)
    at_ends = jnp.where(fixed == ends[:, None], mass, 0)
    low, high = (at_ends * distances).sum(1) * linalg.safe_reciprocal(at_ends.sum(1))
    # Measured from the lower end, an error in the sums of the weights hardly shows.
    inside = jnp.sum(
        jnp.where((fixed > ends[0]) & (fixed < ends[1]), weights * (distances - low), 0)
    )
    at_top = levels[1] - jnp.sum(jnp.where(fixed < ends[1], weights, 0))
    return low + (inside + at_top * (high - low)) * linalg.safe_reciprocal(levels[1] - levels[0])

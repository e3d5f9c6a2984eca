"""Drawing from a distribution with zeros in it."""

import jax.numpy as jnp
from jax import Array, lax


def thresholds(probabilities: Array) -> Array:
    """Return cumulative probabilities along the last axis, with −1 for impossible outcomes.

    The last possible outcome takes whatever rounding has left over.
    """
    axis, possible = probabilities.ndim - 1, probabilities > 0
    running = jnp.cumsum(probabilities, axis)
    outcomes = lax.broadcasted_iota(jnp.int32, probabilities.shape, axis)
    last = jnp.where(possible, outcomes, -1).max(axis, keepdims=True)
    return jnp.where(outcomes == last, 2, jnp.where(possible, running / running[..., -1:], -1))


def draw(thresholds: Array, uniform: Array) -> Array:
    """Return the first outcome whose threshold exceeds `uniform`, or −1 if none is possible."""
    count = len(thresholds)
    first = jnp.where(thresholds > uniform, jnp.arange(count, dtype=jnp.int32), count).min()
    return jnp.where(first == count, -1, first)

"""Fixed pseudo-random numbers, which are quick to compile and the same in every JAX version."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def scrambled(index: Array, count: int, dtype: DTypeLike) -> Array:
    """`count` values in [−1, 1) for each integer of `index`. Saved files depend on them."""
    state = index.astype(jnp.uint32)[:, None] * np.uint32(0x9E3779B1)
    state = state + np.arange(1, count + 1, dtype=np.uint32) * np.uint32(0x7FEB352D)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        state = (state ^ (state >> 15)) * np.uint32(multiplier)
    return (state >> 8).astype(dtype) / 2**23 - 1

"""Random numbers that are the same on the host and under JAX.

A seed is the two words of a Threefry key, on the last axis. The draws are those that
`jax.random` makes from that key, so eager and compiled calls choose the same rows.
"""

import math
from typing import Any

import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p
from jax.typing import DTypeLike

from rjax.numerics.backend import on_host, xp
from rjax.numerics.linalg import erf_inverse

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def split(seed: Array, count: int = 2) -> Array:
    """`count` seeds, along a new first axis."""
    return xp.moveaxis(xp.stack(_threefry(seed, _counters(count)), -1), -2, 0)


def bits(seed: Array, count: int) -> Array:
    return bits_at(seed, _counters(count))


def bits_at(seed: Array, counters: Array) -> Array:
    """The words of `bits` at these places, whatever others are drawn."""
    first, second = _threefry(seed, counters)
    return first ^ second


def uniform(seed: Array, count: int, low: float, high: float) -> Array:
    """In float32, so that every dtype draws the same."""
    unit = (bits(seed, count) >> 9).astype(np.float32) * 2.0**-23
    start = np.float32(low)
    return xp.maximum(start, unit * (np.float32(high) - start) + start)


def normal(seed: Array, shape: tuple[int, ...]) -> Array:
    levels = uniform(seed, math.prod(shape), -1 + 2.0**-24, 1).reshape(shape)
    return math.sqrt(2) * erf_inverse(levels)


def below(seed: Array, limit: Array) -> Array:
    """For each seed, a whole number from 0 to `limit` − 1."""
    span = xp.maximum(limit, 1).astype(np.uint32)
    high, low = bits(split(seed), 1)[..., 0] % span
    return ((high * ((np.uint32(2**16) % span) ** 2 % span) + low) % span).astype(np.int32)


def permutation(seed: Any, count: int) -> Array:
    """For each seed, the numbers below `count` in a random order."""
    order = xp.broadcast_to(xp.arange(count, dtype=np.int32), (*seed.shape[:-1], count))
    # Sorting by 32 bits leaves ties, which further rounds break.
    for _ in range(math.ceil(3 * math.log(max(1, count)) / math.log(2**32 - 1))):
        seed, draw = split(seed)
        order = xp.take_along_axis(order, xp.argsort(bits(draw, count), stable=True), -1)
    return order


def scrambled(index: Array, count: int, dtype: DTypeLike) -> Array:
    """`count` fixed values in [−1, 1) for each integer of `index`. Saved files depend on them."""
    state = index.astype(np.uint32)[:, None] * np.uint32(0x9E3779B1)
    state = state + np.arange(1, count + 1, dtype=np.uint32) * np.uint32(0x7FEB352D)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        state = (state ^ (state >> 15)) * np.uint32(multiplier)
    return (state >> 8).astype(dtype) / 2**23 - 1


def _counters(count: int) -> Array:
    return xp.arange(count, dtype=np.uint32)


def _threefry(seed: Array, counters: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011) of these counters."""
    seed = xp.asarray(seed)
    words = xp.broadcast_arrays(seed[..., :1], seed[..., 1:], xp.zeros_like(counters), counters)
    if not on_host():
        return tuple(threefry2x32_p.bind(*words))
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    first, second = words[2] + keys[0], words[3] + keys[1]
    for turn in range(1, 6):
        for rotation in _ROTATIONS[(turn - 1) % 2]:
            first += second
            second = (second << rotation | second >> (32 - rotation)) ^ first
        first += keys[turn % 3]
        second += keys[(turn + 1) % 3] + np.uint32(turn)
    return first, second

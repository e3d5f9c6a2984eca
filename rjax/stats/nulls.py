"""Rearrangements of rows under which independent views look as they did.

Each null gives the rows that take part, and a way to draw a partner for every row. Shapes depend
on nothing traced: rows of weight 0 are sorted last, and keep themselves as partners.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_SHUFFLE_ROWS = 2048
_SMALLEST_STRATUM = 4


class Null(NamedTuple):
    """Rows are taken in `order`; `used` and the output of `partners(key)` refer to that order."""

    order: Array
    used: Array
    partners: Callable[[Array], Array]


def by_shifts(order: Array, live: Array) -> Null:
    """Circular shifts of the live rows, which keep the dependence within a series."""
    order = _live_first(order, live)
    position, count = jnp.arange(len(order), dtype=jnp.int32), live.sum(dtype=jnp.int32)

    def partners(key: Array) -> Array:
        shift = jax.random.randint(key, (), 0, count, jnp.int32)
        return jnp.where(position < count, (position + shift) % count, position)

    return Null(order, position < count, partners)


def by_rows(live: Array, key: Array) -> Null:
    """Permutations of independent rows."""
    rows = len(live)
    if rows > _SHUFFLE_ROWS:
        # The shifts of one shuffle are a group of permutations too, and need no sort for each draw.
        return by_shifts(jax.random.permutation(key, rows), live)
    order = _live_first(jnp.arange(rows), live)
    used = live[order]
    return Null(order, used, lambda key: _live_first(jax.random.permutation(key, rows), used))


def by_groups(groups: Array, count: int, live: Array) -> Null:
    """Permutations of whole groups, each row to the same position in another group.

    Only groups of one length can swap. So groups are ranked by length, and each run of about √G
    is cut to its shortest member. `count` is an upper bound on G, the number of groups.
    """
    order = _live_first(jnp.argsort(groups), live)
    labels, live = groups[order], live[order]
    group = jnp.cumsum(jnp.append(False, labels[1:] != labels[:-1]), dtype=jnp.int32)
    group = jnp.minimum(group, count - 1)
    lengths = jnp.zeros(count, jnp.int32).at[group].add(live.astype(jnp.int32))
    starts = jnp.cumsum(lengths, dtype=jnp.int32) - lengths
    position = jnp.arange(len(order), dtype=jnp.int32) - starts[group]

    present = jnp.count_nonzero(lengths).astype(jnp.int32)
    run = jnp.maximum(_SMALLEST_STRATUM, jnp.sqrt(present.astype(jnp.float32)).astype(jnp.int32))
    longest_first, rank = jnp.argsort(-lengths), jnp.arange(count, dtype=jnp.int32)
    shortest = lengths[longest_first][jnp.minimum((rank // run + 1) * run, present) - 1]
    cut = jnp.where(rank < present, shortest, 0)
    used = live & (position < jnp.zeros_like(lengths).at[longest_first].set(cut)[group])

    def partners(key: Array) -> Array:
        shuffled = jnp.lexsort((jax.random.bits(key, (count,), jnp.uint32), -cut))
        partner = jnp.zeros_like(longest_first).at[longest_first].set(longest_first[shuffled])
        return jnp.where(used, starts[partner[group]] + position, 0)

    return Null(order, used, partners)


def _live_first(order: Array, live: Array) -> Array:
    return order[jnp.argsort(~live[order], stable=True)]

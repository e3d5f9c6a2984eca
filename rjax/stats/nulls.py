"""Rearrangements of rows under which independent views look as they did, and their p-values.

Shapes depend on nothing traced: rows of weight 0 are sorted last, and take no part.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from rjax.numerics import linalg, random
from rjax.numerics.backend import scatter, xp
from rjax.numerics.batches import map_batches

_SHUFFLE_ROWS = 2048
_SMALLEST_STRATUM = 4
_GATHERED_ELEMENTS = 2**20


class Null(NamedTuple):
    """Rows are taken in `order`, to which `used` refers.

    `partners(seeds)` gives each row a partner for each draw. None stands for circular shifts.
    """

    order: Array
    used: Array
    partners: Callable[[Array], Array] | None


def p_values(outer: Array, inner: Array, room: Array, null: Null, seeds: Array) -> Array:
    """For each column, the share of draws whose product is `room` times the data's, or more."""
    outer, inner = (xp.where(null.used[:, None], side[null.order], 0) for side in (outer, inner))
    # A draw that differs from the data only by rounding counts as a tie.
    observed = room * linalg.column_dots(outer, inner) - 64 * linalg.epsilon(outer.dtype)
    if (partners := null.partners) is None:
        drawn = _shifted_products(outer, inner, null.used.sum(dtype=np.int32), seeds)
    else:
        size = max(1, _GATHERED_ELEMENTS // inner.size)
        drawn = map_batches(lambda s: linalg.column_dots(outer, inner[partners(s)]), seeds, size)
    return (1 + (drawn >= observed).sum(0, dtype=outer.dtype)) / (1 + len(seeds))


def by_shifts(order: Array, live: Array) -> Null:
    """Circular shifts of the live rows, which keep the dependence within a series."""
    order = _live_first(order, live)
    return Null(order, live[order], None)


def by_rows(live: Array, seed: Array) -> Null:
    """Permutations of independent rows."""
    rows = len(live)
    if rows > _SHUFFLE_ROWS:
        # The shifts of one shuffle are a group of permutations too, and need no sort for each draw.
        return by_shifts(random.permutation(seed, rows), live)
    order = _live_first(xp.arange(rows), live)
    used = live[order]
    return Null(order, used, lambda seeds: _live_first(random.permutation(seeds, rows), used))


def by_groups(groups: Array, count: int, live: Array) -> Null:
    """Permutations of whole groups, each row to the same position in another group.

    Only groups of one length can swap. So groups are ranked by length, and each run of about √G
    is cut to its shortest member. `count` is an upper bound on G, the number of groups.
    """
    order = _live_first(xp.argsort(groups, stable=True), live)
    labels, live = groups[order], live[order]
    group = xp.cumsum(xp.append(False, labels[1:] != labels[:-1]), dtype=np.int32)
    group = xp.minimum(group, count - 1)
    lengths = scatter(xp.zeros(count, np.int32), group, live.astype(np.int32), add=True)
    starts = xp.cumsum(lengths, dtype=np.int32) - lengths
    position = xp.arange(len(order), dtype=np.int32) - starts[group]

    present = xp.sum(lengths != 0, dtype=np.int32)
    run = xp.maximum(_SMALLEST_STRATUM, xp.sqrt(present.astype(np.float32)).astype(np.int32))
    longest_first, rank = xp.argsort(-lengths, stable=True), xp.arange(count, dtype=np.int32)
    shortest = lengths[longest_first][xp.minimum((rank // run + 1) * run, present) - 1]
    cut = xp.where(rank < present, shortest, 0)
    own_rank = xp.argsort(longest_first)[group]
    used = live & (position < cut[own_rank])

    def partners(seeds: Array) -> Array:
        lots = random.bits(seeds, count)
        shuffled = longest_first[xp.lexsort((lots, xp.broadcast_to(-cut, lots.shape)))]
        return xp.where(used, starts[shuffled[:, own_rank]] + position, 0)

    return Null(order, used, partners)


def _shifted_products(outer: Array, inner: Array, count: Array, seeds: Array) -> Array:
    """Σᵢ outerᵢ · innerᵢ₊ₛ around the first `count` rows, for a random shift s from each seed."""
    size = 2 << (len(outer) - 1).bit_length()
    spectra = [xp.fft.rfft(side.T, size) for side in (outer, inner)]
    by_lag = xp.fft.irfft(spectra[0].conj() * spectra[1], size).T
    shifts = random.below(seeds, count)
    return by_lag[shifts] + by_lag[shifts - count]


def _live_first(order: Array, live: Array) -> Array:
    return xp.take_along_axis(order, xp.argsort(~live[order], stable=True), -1)

"""The weighted rows that a kernel is fitted to: their means and their subsamples."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import numpy as np
from jax import Array

from rjax.inputs.rows import Rows
from rjax.numerics import linalg, random
from rjax.numerics.backend import scatter, widest, xp
from rjax.numerics.batches import Batch, any_batch, fold_batches, light_batch_rows
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul
from rjax.numerics.sharding import (
    Axes,
    heaviest,
    max_across,
    part_count,
    sum_across,
    sum_before,
    take_rows,
)

T = TypeVar("T")
Ranking = Callable[[Array, Array], Array]

_POOL_ROWS = 8192
_MEDIAN_ROWS, _BANDS = 1024, 32
_PROJECTIONS = 8
_SUM_BITS = 48  # up to here, a float32 sum errs by far less than the 2³² at which integers wrap


@dataclasses.dataclass(frozen=True)
class Sample:
    """An (N, d) view with weights that sum to 1 (None is uniform), and the dtype to compute in.

    `transform` is applied batch by batch, so a rescaled copy of the view is never held.
    With `axes`, the arrays are one device's part, while `len` and every method cover all rows.

    A sum over all rows rounds differently for each split, and its last bit could change which
    rows a subsample chooses. So those go by `given_weights`, which are not divided by their sum,
    and by `ranking(rows, weights)`, which stands in for `transform` and sees only their own rows.
    """

    data: Array
    weights: Array | None
    dtype: np.dtype
    transform: Callable[[Array], Array] = lambda rows: rows
    axes: Axes = ()
    given_weights: Array | None = None
    ranking: Ranking = lambda rows, _: rows

    @classmethod
    def of(cls, rows: Rows, name: str) -> Self:
        view, weights = rows.views[name], rows.weights
        return cls(view, rows.shares(), rows.dtype, axes=rows.axes, given_weights=weights)

    def __len__(self) -> int:
        return len(self.data) * part_count(self.axes)

    def then(self, step: Callable[[Array], Array], ranking: Ranking | None = None) -> Self:
        """A `step` that keeps the proportions of distances, as a shift does, needs no `ranking`."""
        moved = dataclasses.replace(self, transform=lambda rows: step(self.transform(rows)))
        if ranking is None:
            return moved
        return dataclasses.replace(moved, ranking=lambda rows, p: ranking(self.ranking(rows, p), p))

    def without_gradient(self) -> Self:
        data, weights = frozen = stop_gradient(given := (self.data, self.weights))
        return self if frozen is given else dataclasses.replace(self, data=data, weights=weights)

    def take(self, index: Array) -> Array:
        return self.transform(take_rows(self.data, index, self.axes))

    def anchor(self) -> Array:
        """One row of positive weight, of shape (1, d)."""
        weights = self.weights
        index = xp.zeros((), np.int32) if weights is None else heaviest(weights, self.axes)
        return stop_gradient(self.take(index[None]))

    def fold(
        self, summarize: Callable[[Batch], T], merge: Callable[[T, T], T] | None, *, light: bool
    ) -> T:
        """`fold_batches` over the transformed rows, as floats. `light` if it does little work."""

        def of(batch: Batch) -> T:
            return summarize(
                batch._replace(rows=xp.asarray(self.transform(batch.rows), self.dtype))
            )

        size = light_batch_rows(self.data) if light else None
        return fold_batches(of, merge, self.data, self.weights, self.dtype, self.axes, limit=size)

    def mean(self, function: Callable[[Array], Array]) -> Array:
        """The weighted mean of a function that maps float rows (n, d) to (n, m)."""
        return self.fold(lambda b: matmul(b.weights, function(b.rows)), None, light=True)

    def varies(self) -> Array:
        """False if all rows of positive weight are equal."""
        anchor = self.anchor()

        def differs(rows: Array, weights: Array | None) -> Array:
            unequal = stop_gradient(self.transform(rows)) != anchor
            return xp.any(unequal if weights is None else unequal & (weights[:, None] > 0))

        own = any_batch(differs, self.data, self.weights)
        return max_across(own.astype(np.int32), self.axes) > 0

    @functools.cached_property
    def column_means(self) -> Array:
        # Measured from a row, the mean of a constant column is exact and an offset costs no digits.
        anchor = self.anchor().astype(self.dtype)
        return anchor[0] + self.mean(lambda rows: rows - anchor)

    def column_deviations(self) -> Array:
        """Standard deviations, in units where squaring neither overflows nor underflows."""
        means = self.column_means

        def squares(batch: Batch) -> tuple[Array, Array]:
            centered = batch.rows - means
            if self.weights is not None:
                centered = xp.where(batch.weights[:, None] > 0, centered, 0)
            reach = stop_gradient(xp.maximum(centered.max(0), -centered.min(0)))
            centered *= 1 / linalg.unit_of(reach)
            centered *= centered
            return reach, matmul(batch.weights, centered)

        reach, total = self.fold(squares, _merge_squares, light=True)
        return linalg.unit_of(reach) * linalg.safe_sqrt(total)

    def fingerprint(self) -> Array:
        """Pseudo-random projections of the centred rows, then their level and their size.

        They tell whether an array is this one, in this order. Saved files hold them.
        """
        plain = self.without_gradient()
        means = plain.column_means
        columns = random.scrambled(-1 - xp.arange(len(means)), _PROJECTIONS, self.dtype)

        def project(batch: Batch) -> tuple[Array, Array]:
            mixed = xp.sqrt(batch.weights)[:, None] * matmul(batch.rows - means, columns)
            noise = random.scrambled(batch.positions, _PROJECTIONS, self.dtype)
            return linalg.column_dots(mixed, noise), xp.sum(mixed**2)

        projections, squares = plain.fold(project, None, light=True)
        level, size = matmul(means, columns[:, 0]), xp.sqrt(squares / _PROJECTIONS)
        return xp.concatenate([projections, level[None], size[None]])

    def spread_evenly(self, count: int) -> tuple[Array, Array]:
        """Up to `count` rows from all over the view, and weights that sum to 1. No gradient.

        A row of weight 0 gives way to one that counts.
        """
        places = (
            np.arange(count) * 0.618034 % 1 * len(self) if count < len(self) else range(len(self))
        )
        plain, index = self.without_gradient(), xp.asarray(np.array(places, np.int32))
        rows = plain.take(index).astype(self.dtype)
        if plain.weights is None:
            return rows, xp.full(len(rows), 1 / len(rows), self.dtype)
        weights = take_rows(plain.weights, index, self.axes)
        rows = xp.where(weights[:, None] > 0, rows, plain.anchor().astype(self.dtype))
        return rows, weights * linalg.safe_reciprocal(weights.sum())

    def by_radius(self, count: int) -> tuple[Array, Array]:
        """Positions and weights of distinct rows at quantiles of the distance to the mean.

        Up to the size of the pool, the choice does not depend on the order of the rows.
        """
        offsets = np.random.RandomState(0).uniform(size=_POOL_ROWS).astype(self.dtype)
        index, weights, order = self._distinct_pool(xp.asarray(offsets))
        if len(index) <= count:
            return index, weights
        if len(self) > len(index):
            # Rounding swaps rows of nearly one radius, which matters only at the edge of a band.
            order = xp.sort(order.reshape(_BANDS, -1), 1).ravel()
        chosen, weights = _thin(weights[order], xp.full(count, 0.5, self.dtype))
        return index[order[chosen]], weights

    def at_random(self, counts: Sequence[int], seed: Array) -> list[tuple[Array, Array]]:
        """For each count, positions and weights of distinct rows from stretches of equal weight.

        The choice does not change when the values move a little, as they do by rounding.
        """
        size = max(_POOL_ROWS, 4 * min(counts))
        levels = random.uniform(seed, sum(counts) + size, 0.01, 0.99).astype(self.dtype)
        *offsets, pool_offsets = xp.split(levels, np.cumsum(counts))
        index, weights, _ = self._distinct_pool(pool_offsets)
        weights = stop_gradient(weights)
        thinned = (
            _thin(weights, own) if len(own) < len(index) else (..., weights) for own in offsets
        )
        return [(index[chosen], own) for chosen, own in thinned]

    def pairs_for_median(self) -> tuple[Array, Array]:
        """A bounded subsample, and the weight of each pair of its rows."""
        index, weights = self.by_radius(_MEDIAN_ROWS)
        return self.take(index), xp.where(index[:, None] != index, weights[:, None] * weights, 0)

    def _distinct_pool(self, offsets: Array) -> tuple[Array, Array, Array]:
        """Up to len(offsets) positions; their weights, equal rows merged; their order by radius."""
        dtype, size, axes, total = self.dtype, len(offsets), self.axes, len(self)
        given = self.weights if self.given_weights is None else self.given_weights
        weights = xp.ones(min(total, size), dtype)
        if total <= size:
            index = xp.arange(total, dtype=np.int32)
            if given is not None:
                given = xp.where(given == 0, 0, given).astype(
                    dtype
                )  # a removed row has no gradient
                weights = take_rows(_below_two(given, axes), index, axes)
        elif given is None:
            index = xp.minimum(_levels(offsets) * total, total - 1).astype(np.int32)
        else:
            index = _quantiles(given.astype(dtype), _levels(offsets), axes)
        weights = weights / weights.sum()

        rows = take_rows(stop_gradient(self.data), index, axes)
        fixed = stop_gradient(weights)
        centered = centered_rows(stop_gradient(self.ranking(rows, fixed)), fixed)
        tie_break = np.cos(np.arange(1, rows.shape[1] + 1) ** 2.0).astype(dtype)
        order = xp.lexsort((weights == 0, xp.sum(centered * tie_break, 1), xp.sum(centered**2, 1)))
        ranked = rows[order]
        is_new = xp.any(ranked != xp.roll(ranked, 1, 0), 1)
        first = linalg.running_max(xp.where(is_new, xp.arange(len(rows)), 0))
        return index, scatter(xp.zeros_like(weights), order[first], weights[order], add=True), order


def centered_rows(rows: Array, weights: Array) -> Array:
    """A few rows less their mean, twice, so that a large offset leaves nothing behind."""
    rows = rows.astype(weights.dtype)
    rows = rows - linalg.column_dots(weights[:, None], rows)
    return rows - linalg.column_dots(weights[:, None], rows)


def _merge_squares(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each part is a greatest distance, and a sum of squares in the unit of that distance."""
    reach = xp.maximum(parts[0][0], parts[1][0])
    first, second = (
        total * xp.minimum(linalg.unit_of(own) / linalg.unit_of(reach), 1) ** 2
        for own, total in parts
    )
    return reach, first + second


def _thin(weights: Array, offsets: Array) -> tuple[Array, Array]:
    """Choose len(offsets) positions: all of positive weight if they fit, else a weighted sample."""
    count, places = len(offsets), xp.arange(len(offsets), dtype=weights.dtype)
    present = xp.sum(weights != 0, dtype=weights.dtype)
    fits = present <= count
    # The cap keeps one much-repeated row from taking all the places.
    chance = xp.where(fits, xp.sign(weights), xp.minimum(weights, 1 / count))
    each_once = (xp.minimum(places, present - 1) + 0.5) / present
    chosen = _quantiles(chance, xp.where(fits, each_once, _levels(offsets)))
    return chosen, xp.where(places < present, weights[chosen] / linalg.nonzero(chance[chosen]), 0)


def _levels(offsets: Array) -> Array:
    return (xp.arange(len(offsets), dtype=offsets.dtype) + offsets) * (1 / len(offsets))


def _below_two(weights: Array, axes: Axes) -> Array:
    """A power of two divides exactly, however a compiler goes about it."""
    return weights / linalg.unit_of(max_across(weights.max(), axes))


def _quantiles(weights: Array, levels: Array, axes: Axes = ()) -> Array:
    """The positions at these shares of all the weight. Whole numbers add up alike in any order."""
    count, weights = len(weights) * part_count(axes), stop_gradient(weights)
    ticks = xp.ceil(_below_two(weights, axes) * 2.0 ** min(30, _SUM_BITS - count.bit_length()))
    rough = xp.cumsum(ticks, dtype=widest(ticks.dtype))
    wrapped = xp.cumsum(ticks.astype(np.uint32), dtype=np.uint32)
    rough, wrapped = (part + sum_before(part[-1], axes) for part in (rough, wrapped))
    # The integers have the low bits exactly, and the floats say how often those have wrapped.
    low = wrapped.astype(weights.dtype)
    cumulative = xp.round((rough - low) / 2.0**32).astype(low.dtype) * 2.0**32 + low
    below = xp.searchsorted(cumulative, levels * max_across(cumulative[-1], axes))
    return xp.minimum(sum_across(below.astype(np.int32), axes), count - 1)

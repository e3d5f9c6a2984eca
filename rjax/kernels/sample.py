"""The weighted rows that a kernel is fitted to."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.batches import Batch, any_batch, fold_batches, light_batch_rows, sum_batches
from rjax.numerics.collectives import Axes, heaviest, max_across, part_count, take_rows
from rjax.numerics.linalg import matmul

Ranking = Callable[[Array, Array], Array]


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

    def __len__(self) -> int:
        return len(self.data) * part_count(self.axes)

    def then(self, step: Callable[[Array], Array], ranking: Ranking | None = None) -> Self:
        """A `step` that keeps the proportions of distances, as a shift does, needs no `ranking`."""
        moved = dataclasses.replace(self, transform=lambda rows: step(self.transform(rows)))
        if ranking is None:
            return moved
        return dataclasses.replace(moved, ranking=lambda rows, p: ranking(self.ranking(rows, p), p))

    def without_gradient(self) -> Self:
        data, weights = lax.stop_gradient((self.data, self.weights))
        return dataclasses.replace(self, data=data, weights=weights)

    def take(self, index: Array) -> Array:
        return self.transform(take_rows(self.data, index, self.axes))

    def anchor(self) -> Array:
        """One row of positive weight, of shape (1, d)."""
        weights = self.weights
        index = jnp.zeros((), jnp.int32) if weights is None else heaviest(weights, self.axes)
        return lax.stop_gradient(self.take(index[None]))

    def total(self, summarize: Callable[[Array, Array], Array], *, light: bool = False) -> Array:
        """The sum of `summarize(rows, weights)` over batches. `light` if it does little work."""
        return sum_batches(
            lambda batch: summarize(self.transform(batch.rows), batch.weights),
            self.data,
            self.weights,
            self.dtype,
            self.axes,
            light_batch_rows(self.data) if light else None,
        )

    def mean(self, function: Callable[[Array], Array]) -> Array:
        """The weighted mean of a function that maps float rows (n, d) to (n, m)."""
        return self.total(lambda rows, p: matmul(p, function(self._floats(rows))), light=True)

    def varies(self) -> Array:
        """False if all rows of positive weight are equal."""
        anchor = self.anchor()

        def differs(rows: Array, weights: Array | None) -> Array:
            unequal = lax.stop_gradient(self.transform(rows)) != anchor
            return jnp.any(unequal if weights is None else unequal & (weights[:, None] > 0))

        own = any_batch(differs, self.data, self.weights)
        return max_across(own.astype(jnp.int32), self.axes) > 0

    def column_means(self) -> Array:
        # Measured from a row, the mean of a constant column is exact and an offset costs no digits.
        anchor = self._floats(self.anchor())
        return anchor[0] + self.mean(lambda rows: rows - anchor)

    def column_deviations(self, means: Array) -> Array:
        """Standard deviations, in units where squaring neither overflows nor underflows."""

        def squares(batch: Batch) -> tuple[Array, Array]:
            centered = self._floats(self.transform(batch.rows)) - means
            centered = jnp.where(batch.weights[:, None] > 0, centered, 0)
            reach = lax.stop_gradient(jnp.abs(centered).max(0))
            return reach, matmul(batch.weights, (centered / linalg.unit_of(reach)) ** 2)

        size = light_batch_rows(self.data)
        reach, total = fold_batches(
            squares, _merge_squares, self.data, self.weights, self.dtype, self.axes, size
        )
        return linalg.unit_of(reach) * linalg.safe_sqrt(total)

    def _floats(self, rows: Array) -> Array:
        return rows.astype(self.dtype)


def _merge_squares(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each part is a greatest distance, and a sum of squares in the unit of that distance."""
    reach = jnp.maximum(parts[0][0], parts[1][0])
    first, second = (
        total * jnp.minimum(linalg.unit_of(own) / linalg.unit_of(reach), 1) ** 2
        for own, total in parts
    )
    return reach, first + second


def centered_rows(rows: Array, weights: Array) -> Array:
    """A few rows less their mean, twice, so that a large offset leaves nothing behind."""
    rows = rows.astype(weights.dtype)
    rows = rows - jnp.sum(weights[:, None] * rows, 0)
    return rows - jnp.sum(weights[:, None] * rows, 0)

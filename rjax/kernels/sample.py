"""The weighted rows that a kernel is fitted to."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.batches import Batch, fold_batches, sum_batches
from rjax.numerics.collectives import Axes, heaviest, part_count, take_rows


@dataclasses.dataclass(frozen=True)
class Sample:
    """An (N, d) view with weights that sum to 1 (None is uniform), and the dtype to compute in.

    `transform` is applied batch by batch, so a rescaled copy of the view is never held.
    With `axes`, the arrays are one device's part, while `len` and every method cover all rows.
    `given_weights` are those before division by their sum, whose rounding depends on the split.
    """

    data: Array
    weights: Array | None
    dtype: np.dtype
    transform: Callable[[Array], Array] = lambda rows: rows
    axes: Axes = ()
    given_weights: Array | None = None

    def __len__(self) -> int:
        return len(self.data) * part_count(self.axes)

    def then(self, step: Callable[[Array], Array]) -> Self:
        return dataclasses.replace(self, transform=lambda rows: step(self.transform(rows)))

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

    def total(self, summarize: Callable[[Array, Array], Array]) -> Array:
        """The sum of `summarize(rows, weights)` over batches."""
        return sum_batches(
            lambda batch: summarize(self.transform(batch.rows), batch.weights),
            self.data,
            self.weights,
            self.dtype,
            self.axes,
        )

    def mean(self, function: Callable[[Array], Array]) -> Array:
        """The weighted mean of a function that maps float rows (n, d) to (n, m)."""
        return self.total(lambda rows, p: jnp.sum(p[:, None] * function(self._floats(rows)), 0))

    def varies(self) -> Array:
        """False if all rows of positive weight are equal."""
        anchor = self.anchor()
        return self.total(lambda rows, p: jnp.sum(jnp.where(rows != anchor, p[:, None], 0))) > 0

    def column_means(self) -> Array:
        # Measured from a row, the mean of a constant column is exact and an offset costs no digits.
        anchor = self._floats(self.anchor())
        return anchor[0] + self.mean(lambda rows: rows - anchor)

    def column_deviations(self, means: Array) -> Array:
        """Standard deviations, in units where squaring neither overflows nor underflows."""

        def reach(batch: Batch) -> Array:
            distance = jnp.abs(self._floats(self.transform(batch.rows)) - means)
            return lax.stop_gradient(jnp.max(jnp.where(batch.weights[:, None] > 0, distance, 0), 0))

        farthest = fold_batches(reach, jnp.maximum, self.data, self.weights, self.dtype, self.axes)
        unit = linalg.unit_of(farthest)

        def squares(rows: Array, p: Array) -> Array:
            scaled = jnp.where(p[:, None] > 0, self._floats(rows) - means, 0) / unit
            return jnp.sum(p[:, None] * scaled**2, 0)

        return unit * linalg.safe_sqrt(self.total(squares))

    def _floats(self, rows: Array) -> Array:
        return rows.astype(self.dtype)

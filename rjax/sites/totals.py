"""Means and covariances of rows, added up on the device that holds the rows."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rjax.numerics.devices import (
    Tensor,
    beside,
    in_float64,
    kept_where,
    library_of,
    product,
    to_host,
)

# Up to this width float64 costs nothing, and long sums of equal terms, as of one-hot rows, need it.
NARROW = 256


class Totals:
    """The number of rows so far, each block's mean, and the centred products of pairs of blocks.

    All of it is in `state`, which a journal can save and give back in NumPy.
    """

    def __init__(self, state: dict[Any, Any] | None = None, *, precise: bool = False) -> None:
        self.state, self._precise = {} if state is None else state, precise

    @property
    def count(self) -> int:
        return self.state.get("count", 0)

    def add(
        self, blocks: Mapping[str, Tensor], real: np.ndarray, pairs: Iterable[tuple[str, str]]
    ) -> None:
        """Add a batch of blocks, (sequences, positions, width), where its rows are `real`."""
        if added := int(real.sum()):
            centered = {
                name: self._centered(name, rows, real, added) for name, rows in blocks.items()
            }
            for first, second in pairs:
                left, right = centered[first], centered[second]
                left = left if left.dtype.itemsize <= right.dtype.itemsize else beside(left, right)
                self._accumulate((first, second), product(left.T, right))
            self.state["count"] = self.count + added

    def add_squares(self, name: str, rows: Tensor) -> None:
        """Add Σ g gᵀ and Σ ‖g‖⁴ over rows that are 0 in padding, and are not to be centred."""
        rows, xp = self._for_sums(rows), library_of(rows)
        self._accumulate((name, name), product(rows.T, rows))
        squares = in_float64(xp.sum(rows * rows, axis=1))
        self._accumulate((name, "fourth"), xp.sum(squares * squares)[None])

    def mean(self, name: str) -> np.ndarray:
        return to_host(self.state[name, "origin"]) + to_host(self.state[name, "shift"])

    def covariance(self, first: str, second: str) -> np.ndarray:
        """Return a pair's covariance, or for `add_squares` the second moment."""
        return to_host(self.state[first, second]) / self.count

    def variances(self, name: str) -> np.ndarray:
        products = self.state[name, name]
        return to_host(library_of(products).linalg.diagonal(products)) / self.count

    def fourth_moment(self, name: str) -> np.ndarray:
        return self.covariance(name, "fourth")[0]

    def _centered(self, name: str, rows: Tensor, real: np.ndarray, added: int) -> Tensor:
        """Centre a batch, and append the row whose square merges it (Chan, Golub and LeVeque)."""
        rows, real, xp = self._for_sums(rows), real.ravel(), library_of(rows)
        # Measured from one of its own rows, a large mean costs no digits, and a constant is 0.
        origin = beside(self.state.setdefault((name, "origin"), rows[int(real.argmax())] + 0), rows)
        rows = kept_where(real, rows - origin)
        mean = xp.sum(rows, axis=0) / added
        shift = beside(self.state.get((name, "shift"), mean), rows)
        share = added / (self.count + added)
        self.state[name, "shift"] = shift + share * (mean - shift)
        step = math.sqrt(self.count * share) * (mean - shift)
        return xp.concat([kept_where(real, rows - mean), step[None]])

    def _for_sums(self, rows: Tensor) -> Tensor:
        rows = rows.reshape(-1, rows.shape[-1])
        return in_float64(rows) if self._precise or rows.shape[1] <= NARROW else rows

    def _accumulate(self, key: tuple[str, str], total: Tensor) -> None:
        if key in self.state:
            total += beside(self.state[key], total)
        self.state[key] = total

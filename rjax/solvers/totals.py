"""Counts and moments that stay right however many batches are added to them."""

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rjax.numerics import linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.pytree import pytree
from rjax.numerics.sharding import Axes, max_across
from rjax.solvers import moments
from rjax.solvers.moments import Moments


@pytree
class Count:
    """A whole number in two 32-bit words."""

    high: Array
    low: Array

    @staticmethod
    def of(number: ArrayLike) -> "Count":
        return Count(xp.zeros((), np.uint32), xp.asarray(number).astype(np.uint32))

    def __add__(self, other: "Count") -> "Count":
        low = self.low + other.low
        return Count(self.high + other.high + (low < self.low).astype(np.uint32), low)

    def __int__(self) -> int:
        return int(self.high) << 32 | int(self.low)

    def astype(self, dtype: DTypeLike) -> Array:
        return self.high.astype(dtype) * 2.0**32 + self.low.astype(dtype)


@pytree
class Totals:
    """Moments, with what rounding has left out of them so far.

    Weights are in `unit`s, a power of two near the largest, so their own size does not matter.
    """

    moments: Moments
    rounding: Moments
    unit: Array

    @staticmethod
    def of(sums: Moments, unit: Array) -> "Totals":
        return Totals(sums, jax.tree.map(xp.zeros_like, sums), unit)

    @property
    def weight(self) -> Array:
        return self.moments.weight * self.unit

    def plus(self, other: Moments, other_unit: Array) -> "Totals":
        unit = xp.maximum(self.unit, other_unit)
        high, low = (_rescaled(part, self.unit, unit) for part in (self.moments, self.rounding))
        other = _rescaled(other, other_unit, unit)
        # Merging into zeros, at the running mean, gives the change rather than the new total.
        zeros = jax.tree.map(xp.zeros_like, high)
        apart = {name: other.means[name] - mean for name, mean in high.means.items()}
        merged = moments.merge(
            Moments(high.weight, zeros.means, zeros.products),
            Moments(other.weight, apart, other.products),
        )
        change = jax.tree.map(xp.add, Moments(other.weight, merged.means, merged.products), low)
        total = jax.tree.map(xp.add, high, change)
        return Totals(total, jax.tree.map(_rounding_error, high, change, total), unit)


def in_units(weights: Array, axes: Axes = ()) -> tuple[Array, Array]:
    """The weights in a unit near the largest of them, and that unit, which is 0 if they all are."""
    largest = max_across(weights.max(), axes)
    unit = linalg.unit_of(largest)
    return weights / unit, xp.where(largest > 0, unit, 0)


def _rescaled(sums: Moments, old_unit: Array, new_unit: Array) -> Moments:
    factor = old_unit / linalg.nonzero(new_unit)
    products = {pair: factor * product for pair, product in sums.products.items()}
    return Moments(factor * sums.weight, sums.means, products)


def _rounding_error(first: Array, second: Array, total: Array) -> Array:
    """first + second − total, exactly, by Knuth's two-sum."""
    taken = total - first
    return stop_gradient((first - (total - taken)) + (second - taken))

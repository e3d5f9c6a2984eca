"""Counts and moments that stay right however many batches are added to them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from rjax.numerics import linalg
from rjax.numerics.collectives import Axes, max_across
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.numerics.whitening import whitening
from rjax.routing.featurizer import COVARIATES
from rjax.solvers import moments
from rjax.solvers.moments import Moments


@pytree
class Count:
    """A whole number in two 32-bit words."""

    high: Array
    low: Array

    @staticmethod
    def of(number: ArrayLike) -> "Count":
        return Count(jnp.zeros((), jnp.uint32), jnp.asarray(number).astype(jnp.uint32))

    def __add__(self, other: "Count") -> "Count":
        low = self.low + other.low
        return Count(self.high + other.high + (low < self.low).astype(jnp.uint32), low)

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

    @property
    def weight(self) -> Array:
        return self.moments.weight * self.unit

    def plus(self, other: Moments, other_unit: Array) -> "Totals":
        unit = jnp.maximum(self.unit, other_unit)
        high, low = (_rescaled(part, self.unit, unit) for part in (self.moments, self.rounding))
        other = _rescaled(other, other_unit, unit)
        # Merging into zeros, at the running mean, gives the change rather than the new total.
        zeros = jax.tree.map(jnp.zeros_like, high)
        apart = {name: other.means[name] - mean for name, mean in high.means.items()}
        merged = moments.merge(
            Moments(high.weight, zeros.means, zeros.products),
            Moments(other.weight, apart, other.products),
        )
        change = jax.tree.map(jnp.add, Moments(other.weight, merged.means, merged.products), low)
        total = jax.tree.map(jnp.add, high, change)
        return Totals(total, jax.tree.map(_rounding_error, high, change, total), unit)


def no_totals(like: Moments) -> Totals:
    """Zeros in the shapes of `like`."""
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    return jax.tree.map(jnp.asarray, Totals(zeros, zeros, zeros.weight))


def in_units(weights: Array, axes: Axes = ()) -> tuple[Array, Array]:
    """The weights in a unit near the largest of them, and that unit, which is 0 if they all are."""
    largest = max_across(weights.max(), axes)
    unit = linalg.unit_of(largest)
    return weights / unit, jnp.where(largest > 0, unit, 0)


def with_covariates(sums: Moments, covariates: Array | None, weights: Array) -> Moments:
    """Add the covariates' own covariance, which `given_covariates` needs."""
    if covariates is None:
        return sums
    own = moments.batch_moments({COVARIATES: covariates}, weights, [(COVARIATES, COVARIATES)])
    return Moments(sums.weight, sums.means, sums.products | own.products)


def given_covariates(sums: Moments) -> Moments:
    """The moments of what is left after regressing on the covariates, if there are any."""
    if COVARIATES not in sums.means:
        return sums
    whitener = whitening(sums.covariance(COVARIATES, COVARIATES)).matrix
    products = {
        pair: matmul(whitener.T, product) if pair[0] == COVARIATES else product
        for pair, product in sums.products.items()
    }
    return moments.given(Moments(sums.weight, sums.means, products), COVARIATES)


def _rescaled(sums: Moments, old_unit: Array, new_unit: Array) -> Moments:
    factor = old_unit / linalg.nonzero(new_unit)
    products = {pair: factor * product for pair, product in sums.products.items()}
    return Moments(factor * sums.weight, sums.means, products)


def _rounding_error(first: Array, second: Array, total: Array) -> Array:
    """first + second − total, exactly, by Knuth's two-sum."""
    taken = total - first
    return lax.stop_gradient((first - (total - taken)) + (second - taken))

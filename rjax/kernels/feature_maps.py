"""Finite features for a fitted kernel: its own, or those of Nyström or Fourier."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from rjax.kernels.base import BaseKernel
from rjax.kernels.sample import Sample
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul, squared_norms
from rjax.numerics.pytree import pytree

_AUDIT_ROWS = 256
_ROWS_FOR_EACH_LANDMARK = 8
_NEAR_TIE = 1.001
_OUTLYING = 7.0  # times the usual squared distance to the nearest landmark


class Features(NamedTuple):
    """Features (n, m) of some rows, and for each row the squared norm (n,) that they miss."""

    values: Array
    missed: Array


@pytree
class Explicit:
    """A kernel's own finite features."""

    kernel: BaseKernel

    def __call__(self, rows: Array, dtype: np.dtype) -> Array:
        return xp.asarray(self.kernel.features(rows, dtype))

    def features(self, rows: Array, dtype: np.dtype) -> Features:
        return Features(self(rows, dtype), xp.zeros(len(rows), dtype))

    @property
    def basis(self) -> "Basis":
        return self

    def expand(self, coefficients: Array) -> Array:
        """The coefficients on `basis` of functions that have `coefficients` on the features."""
        return coefficients


@pytree
class Sections:
    """k(·, anchorⱼ), centred on the anchors. `means` are the column means under `weights`."""

    kernel: BaseKernel
    anchors: Array
    weights: Array
    means: Array

    def __call__(self, rows: Array, dtype: np.dtype) -> Array:
        return self.center(self.gram(rows, dtype))[0]

    def gram(self, rows: Array, dtype: np.dtype) -> Array:
        return self.kernel.gram(rows, self.anchors, dtype, reduced=True)

    def center(self, gram: Array) -> tuple[Array, Array]:
        """The centred values, and the mean that centring took from each row."""
        values = xp.asarray(gram) - self.means
        levels = matmul(values, self.weights)
        values -= levels[:, None]
        return values, levels

    @property
    def basis(self) -> "Basis":
        return self

    def expand(self, coefficients: Array) -> Array:
        return coefficients


Basis = Explicit | Sections


@pytree
class Landmarks:
    """Nyström features: coordinates in the flat that passes through the landmarks' features.

    Measuring from the landmarks' mean, not from 0, spends no digits on the kernel's constant part.
    """

    sections: Sections
    whitener: Array

    @staticmethod
    def at(kernel: BaseKernel, anchors: Array, dtype: np.dtype) -> "Landmarks":
        gram = xp.asarray(kernel.gram(anchors, anchors, dtype, reduced=True))
        uniform = xp.full(len(gram), 1 / len(gram), dtype)
        means = linalg.column_dots(uniform[:, None], gram)
        centered = gram - means - means[:, None] + means.mean()
        size = linalg.nonzero(xp.maximum(xp.diag(centered).mean(), xp.abs(xp.diag(gram)).mean()))
        jitter, unit = len(anchors) * linalg.epsilon(dtype), linalg.unit_of(size)
        # Centring leaves the constant vector null; adding a multiple of 11ᵀ changes nothing else.
        padded = linalg.symmetrize(centered / unit + 1 / len(anchors))
        factor = factorize.cholesky(linalg.add_diagonal(padded, jitter * size / unit))
        whitener = factorize.invert_lower(factor).T * linalg.rsqrt(unit)
        return Landmarks(Sections(kernel, anchors, uniform, means), whitener)

    @property
    def basis(self) -> Basis:
        return self.sections

    def features(self, rows: Array, dtype: np.dtype) -> Features:
        return self.from_gram(rows, self.sections.gram(rows, dtype))

    def from_gram(self, rows: Array, gram: Array) -> Features:
        (centered, levels), dtype = self.sections.center(gram), gram.dtype
        values = factorize.times_upper(centered, self.whitener)
        own = xp.asarray(self.sections.kernel.diagonal(rows, dtype))
        norms = own - 2 * levels - self.sections.means.mean()
        return Features(values, norms - squared_norms(values))

    def expand(self, coefficients: Array) -> Array:
        return matmul(self.whitener, coefficients)


FeatureMap = Explicit | Landmarks


def choose_landmarks(kernel: BaseKernel, sample: Sample, count: int, seed: Array) -> Array:
    """`count` landmarks for a fitted kernel, or all rows. They do not depend on its bandwidth."""
    if count >= len(sample):
        if sample.weights is None:
            return sample.data
        return xp.where(sample.weights[:, None] > 0, sample.data, sample.anchor())
    (chosen, _), (index, weights) = sample.at_random([count, _ROWS_FOR_EACH_LANDMARK * count], seed)
    # Every fourth, then every second, so that the first quarter and half cover sorted rows too.
    drawn, rows = (
        sample.take(chosen[np.argsort(-np.gcd(np.arange(count), 4), stable=True)]),
        sample.take(index),
    )
    squared = stop_gradient(kernel).in_bandwidths(*stop_gradient((rows, drawn)), sample.dtype)
    if squared is None:
        return drawn
    return _centroids(drawn.astype(sample.dtype), rows.astype(sample.dtype), weights, squared)


def gram_error(kernel: BaseKernel, features: Explicit, sample: Sample) -> Array:
    """‖G − Ĝ‖ / ‖G‖ in the trace norm, for the centred Gram matrix of a subsample."""
    index, weights = sample.by_radius(_AUDIT_ROWS)
    kernel, features, rows, weights = stop_gradient((kernel, features, sample.take(index), weights))
    root = xp.sqrt(weights / weights.sum())
    centering = xp.diag(root) - xp.outer(root, root**2)
    gram = kernel.gram(rows, rows, sample.dtype, reduced=True)
    exact = matmul(centering, matmul(gram, centering.T))
    values = matmul(centering, features(rows, sample.dtype))
    error = (exact - matmul(values, values.T)) / linalg.nonzero(xp.trace(exact))
    return xp.abs(factorize.eigh(error)[0]).sum()


def _centroids(landmarks: Array, rows: Array, weights: Array, squared: Array) -> Array:
    """One step of k-means. A mean of neighbours has less noise than a row, and so explains more."""
    # Ties go to the first landmark, and weights in coarse steps, so that rounding decides nothing
    # and a small change in the data moves the landmarks smoothly.
    least = squared.min(1)
    nearest = xp.argmax(squared <= _NEAR_TIE * least[:, None], 1)
    relative = weights * xp.sum(weights != 0, dtype=weights.dtype) / weights.sum()
    counts = (weights > 0) & ~_outliers(least, weights)
    steps = xp.where(counts, linalg.unit_of(relative * math.sqrt(2)), 0)
    members = xp.where(xp.arange(len(landmarks))[:, None] == nearest, steps, 0)
    pull = matmul(members, rows - landmarks[nearest])
    return landmarks + pull / (1 + members.sum(1, keepdims=True))


def _outliers(least: Array, weights: Array) -> Array:
    """Rows so far from every landmark that they would drag one away from its neighbours."""
    # They hardly move a mean of fourth roots, and it needs no sort as a median would.
    usual = xp.mean(xp.sqrt(xp.sqrt(least)), where=weights > 0) ** 4
    return least > _OUTLYING * usual

"""Finite features for a fitted kernel: its own, or those of Nyström or Fourier."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels import landmarks, subsample
from rjax.kernels.base import BaseKernel
from rjax.kernels.distances import squared_norms
from rjax.kernels.sample import Sample
from rjax.numerics import factorize, linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree

_AUDIT_ROWS = 256


class Features(NamedTuple):
    """Features (n, m) of some rows, and for each row the squared norm (n,) that they miss."""

    values: Array
    missed: Array


@pytree
class Explicit:
    """A kernel's own finite features."""

    kernel: BaseKernel

    def __call__(self, rows: Array, dtype: np.dtype) -> Array:
        return self.kernel.features(rows, dtype)

    def features(self, rows: Array, dtype: np.dtype) -> Features:
        return Features(self(rows, dtype), jnp.zeros(len(rows), dtype))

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
        values = gram - self.means
        levels = matmul(values, self.weights)
        return values - levels[:, None], levels


Basis = Explicit | Sections


@pytree
class Landmarks:
    """Nyström features: coordinates in the flat that passes through the landmarks' features.

    Measuring from the landmarks' mean, not from 0, spends no digits on the kernel's constant part.
    """

    sections: Sections
    whitener: Array

    @property
    def basis(self) -> Basis:
        return self.sections

    def features(self, rows: Array, dtype: np.dtype) -> Features:
        return self.from_gram(rows, self.sections.gram(rows, dtype))

    def from_gram(self, rows: Array, gram: Array) -> Features:
        (centered, levels), dtype = self.sections.center(gram), gram.dtype
        values = linalg.times_upper(centered, self.whitener)
        norms = self.sections.kernel.diagonal(rows, dtype) - 2 * levels - self.sections.means.mean()
        return Features(values, norms - squared_norms(values))

    def expand(self, coefficients: Array) -> Array:
        return matmul(self.whitener, coefficients)


FeatureMap = Explicit | Landmarks


def nystrom(kernel: BaseKernel, sample: Sample, count: int, key: Array) -> Landmarks:
    """Features on `count` landmarks. With as many as there are rows, they are exact."""
    anchors = landmarks.choose(kernel, sample, count, key)
    return on_landmarks(kernel, anchors, kernel.gram(anchors, anchors, sample.dtype, reduced=True))


def on_landmarks(kernel: BaseKernel, anchors: Array, gram: Array) -> Landmarks:
    """`gram` is the reduced Gram matrix of the anchors."""
    means = gram.mean(0)
    centered = gram - means - means[:, None] + means.mean()

    size = linalg.nonzero(jnp.maximum(jnp.diag(centered).mean(), jnp.abs(jnp.diag(gram)).mean()))
    jitter = len(anchors) * linalg.epsilon(gram.dtype)
    # Centring leaves the constant vector null; adding a multiple of 11ᵀ changes nothing else.
    unit = linalg.unit_of(size)
    padded = centered / unit + 1 / len(anchors)
    factor = factorize.cholesky(
        linalg.add_diagonal(linalg.symmetrize(padded), jitter * size / unit)
    )
    whitener = factorize.invert_lower(factor).T * lax.rsqrt(unit)
    uniform = jnp.full_like(means, 1 / len(means))
    return Landmarks(Sections(kernel, anchors, uniform, means), whitener)


def fourier(kernel: BaseKernel, sample: Sample, count: int, key: Array) -> Explicit:
    return Explicit(kernel.with_fourier_features(key, sample.data.shape[1], count, sample.dtype))


def gram_error(kernel: BaseKernel, features: Explicit, sample: Sample) -> Array:
    """‖G − Ĝ‖ / ‖G‖ in the trace norm, for the centred Gram matrix of a subsample."""
    index, weights = subsample.by_radius(sample, _AUDIT_ROWS)
    kernel, features, rows = lax.stop_gradient((kernel, features, sample.take(index)))
    root = jnp.sqrt(weights / weights.sum())
    centering = jnp.diag(root) - jnp.outer(root, root**2)
    exact = matmul(
        centering, matmul(kernel.gram(rows, rows, sample.dtype, reduced=True), centering.T)
    )
    values = matmul(centering, features(rows, sample.dtype))
    error = (exact - matmul(values, values.T)) / linalg.nonzero(jnp.trace(exact))
    return jnp.abs(factorize.eigh(error)[0]).sum()

"""The primal solver: whitened views from covariance matrices, and the modes of a pair."""

import math

import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import factorize, linalg
from rjax.numerics.control import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.numerics.whitening import whitening
from rjax.solvers.modes import Modes, diagnose, pad_modes
from rjax.solvers.ridge import Penalty, Scaled, scale_ridge
from rjax.solvers.svd import top_triplets

_CONVERGED_BELOW = 3e-3


@pytree
class FeatureView:
    """A view whitened in feature space.

    Attributes:
        whitener: W, with Wᵀ (C + λI) W = I on the directions that rounding can resolve.
        lost: The directions that it cannot.
        deviations: The standard deviation of each feature.
        ridge: λ.
        rank: The number of directions kept.
        dimension: The effective dimension, tr C (C + λI)⁻¹.
    """

    whitener: Array
    lost: Array
    deviations: Array
    ridge: Scaled
    rank: Array
    dimension: Array

    def amplification(self, coefficients: Array) -> Array:
        """For each column, how much it magnifies a relative rounding error in the covariance."""
        return jnp.sum(lax.stop_gradient(self.deviations[:, None] * coefficients) ** 2, 0)

    def lost_correlation(self, cross: Array) -> Array:
        """The top correlation of a lost direction with whitened features, from their `cross`."""
        return jnp.sqrt(jnp.sum(lax.stop_gradient(matmul(self.lost.T, cross)) ** 2, 1).max())

    @property
    def noise(self) -> Array:
        """ε/ρ, the error that jittered or random features leave."""
        ridge = self.ridge
        relative = jnp.where(ridge.trace == 0, 0, ridge.trace / ridge.ridge)
        return linalg.epsilon(self.whitener.dtype) * lax.stop_gradient(relative)


@pytree
class FeatureRows:
    """A whitened view with its rows written out: the counterpart of `GramView` in feature space."""

    centered: Array
    whitener: Array

    def features(self) -> Array:
        return self.centered

    def principal_features(self) -> tuple[Array, Array]:
        values, vectors = factorize.eigh(matmul(self.centered.T, self.centered))
        return matmul(lax.stop_gradient(self.centered), vectors), jnp.maximum(values, 0)

    def whitened(self) -> Array:
        return matmul(self.centered, self.whitener)

    def project(self, columns: Array) -> Array:
        whitened = self.whitened()
        return matmul(whitened, matmul(whitened.T, columns))

    def leverages(self) -> Array:
        return jnp.sum(self.whitened() ** 2, 1)


def feature_view(
    covariance: Array, means: Array, missed: Array, ridge: Penalty, varies: Array | bool = True
) -> FeatureView:
    """Whiten a covariance. `missed` is the variance that the features leave out of tr C."""
    rounding = 4 * linalg.epsilon(covariance.dtype) * jnp.abs(means)
    alive = ~(linalg.safe_sqrt(jnp.diag(covariance)) <= rounding) & varies
    covariance = jnp.where(alive[:, None] & alive, covariance, 0)
    scaled = scale_ridge(ridge, jnp.trace(covariance) + missed)
    unit_covariance = covariance / scaled.unit
    matrix, kept, lost = whitening(unit_covariance, scaled.ridge)
    matrix, lost = jnp.where(alive[:, None], matrix, 0), jnp.where(alive[:, None], lost, 0)
    dimension = jnp.sum(matrix * matmul(unit_covariance, matrix))
    whitener = nan_unless(jnp.isfinite(covariance).all(), matrix * lax.rsqrt(scaled.unit))
    deviations = linalg.safe_sqrt(jnp.diag(covariance))
    lost = lost * lax.rsqrt(scaled.unit)
    return FeatureView(whitener, lost, deviations, scaled, kept.sum(dtype=jnp.int32), dimension)


def primal_modes(
    outer: FeatureView, inner: FeatureView, cross: Array, count: int, noise: Array | None = None
) -> Modes:
    """The top `count` modes, from the cross-covariance of the outer and the inner features.

    `noise` is ε/ρ for features that were computed from a Gram matrix, and so share its floor.
    """
    eps = linalg.epsilon(cross.dtype)
    with_inner, with_outer = matmul(cross, inner.whitener), matmul(cross.T, outer.whitener)
    whitened = matmul(outer.whitener.T, with_inner)
    outer_gain, inner_gain = (v.amplification(v.whitener).sum() for v in (outer, inner))
    floor = 4 * eps * (1 + jnp.sqrt(outer_gain * inner_gain))
    if noise is not None:
        floor = jnp.maximum(floor, 2 * jnp.sqrt(noise))

    left, values, right = top_triplets(whitened, floor, count, noise is not None)
    left, right, values = (
        pad_modes(left, count),
        pad_modes(right, count),
        pad_modes(values, count + 1),
    )
    # Rounding can put a correlation just past 1; the clip leaves its gradient alone.
    values = values - lax.stop_gradient(jnp.maximum(values - 1, 0))
    values = nan_unless(jnp.isfinite(whitened).all(), values)
    outer_coefficients = matmul(outer.whitener, left)
    inner_coefficients = matmul(inner.whitener, right)

    blur = eps * (outer.amplification(outer_coefficients) + inner.amplification(inner_coefficients))
    # A dropped direction that correlates with the other view was not null after all.
    overlooked = jnp.maximum(outer.lost_correlation(with_inner), inner.lost_correlation(with_outer))
    by_rounding = 30 * math.sqrt(eps) * (jnp.sqrt(outer_gain) + jnp.sqrt(inner_gain))
    error = jnp.where(overlooked > 0.5 + by_rounding, jnp.minimum(overlooked, 1), blur.max())
    diagnostics = diagnose(
        values[:count],
        values[count],
        floor=floor,
        blur=blur + 32 * eps,
        residual=error,
        converged=error < _CONVERGED_BELOW,
    )
    return Modes(values[:count], outer_coefficients, inner_coefficients, right, right, diagnostics)

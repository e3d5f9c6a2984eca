"""The primal solver: views held as covariance matrices, and the modes of two of them."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import nan_unless, stop_gradient
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static
from rjax.numerics.whitening import whitening
from rjax.solvers.interface import Modes, Penalty, Scaled, diagnose, pad_modes, scale_ridge
from rjax.solvers.moments import Moments, missed_block, reference_block
from rjax.solvers.svd import top_triplets

CONVERGED_BELOW = 3e-3
_MOST_DOUBLINGS, _ABOVE_CHANCE = 2, 1.15
# With more rows, no landmarks are spent on modes at the level of chance: they would only overfit.
_FEW_ROWS = 8192


@pytree
class Covariance:
    """The statistics of one view, less what the covariates explain.

    Attributes:
        matrix, means: Of its features. A feature that is constant has no covariance.
        trace: tr C, with what the features miss and the covariates explain.
        missed: The variance that the features miss.
        reference: For an outer view, the covariance with the function that fixes signs.
        crosses: For an inner view, each outer view's cross-covariance with it, by `name`.
        from_gram: The features were computed from a Gram matrix, and so share its floor.
    """

    matrix: Array
    means: Array
    trace: Array
    missed: Array
    reference: Array | None
    crosses: dict[str, Array]
    name: str = static()
    from_gram: bool = static()

    @staticmethod
    def of(
        sums: Moments, name: str, outers: Sequence[str], varies: Array, *, from_gram: bool
    ) -> "Covariance":
        whole, matrix = sums.covariance(name, name), sums.partial_covariance(name, name)
        means, missed = sums.means[name], xp.maximum(sums.means[missed_block(name)][0], 0)
        rounding = 4 * linalg.epsilon(matrix.dtype) * xp.abs(means)
        alive = ~(linalg.safe_sqrt(xp.diag(matrix)) <= rounding) & varies
        explained = xp.trace(whole) - xp.trace(matrix)
        matrix, missed = xp.where(alive[:, None] & alive, matrix, 0), xp.where(varies, missed, 0)
        reference = None
        if reference_block(name) in sums.means:
            reference = sums.partial_covariance(reference_block(name), name)[0]
        crosses = {outer: sums.partial_covariance(outer, name) for outer in outers}
        trace = xp.trace(matrix) + missed + explained
        return Covariance(matrix, means, trace, missed, reference, crosses, name, from_gram)

    def whiten(self, ridge: Penalty) -> "PrimalView":
        scaled = scale_ridge(ridge, self.trace)
        in_units, alive = self.matrix / scaled.unit, xp.diag(self.matrix)[:, None] != 0
        matrix, kept, lost = whitening(in_units, scaled.ridge)
        matrix, lost = xp.where(alive, matrix, 0), xp.where(alive, lost, 0)
        dimension = xp.sum(matrix * matmul(in_units, matrix))
        per_unit = linalg.rsqrt(scaled.unit)
        whitener = nan_unless(xp.isfinite(self.matrix).all(), matrix * per_unit)
        rank = kept.sum(dtype=np.int32)
        return PrimalView(self, whitener, lost * per_unit, scaled, rank, dimension, ridge.rows)


@pytree
class PrimalView:
    """A whitened view.

    Attributes:
        whitener: W, with Wᵀ (C + λI) W = I on the directions that rounding can resolve.
        lost: The directions that it cannot.
        ridge: λ.
        rank: The number of directions kept.
        dimension: tr C (C + λI)⁻¹.
        rows: N.
    """

    covariance: Covariance
    whitener: Array
    lost: Array
    ridge: Scaled
    rank: Array
    dimension: Array
    rows: Array

    @property
    def noise(self) -> Array:
        """ε/ρ, the error that jittered or random features leave."""
        relative = xp.where(self.ridge.trace == 0, 0, self.ridge.trace / self.ridge.ridge)
        return linalg.epsilon(self.whitener.dtype) * stop_gradient(relative)

    @property
    def missed_share(self) -> Array:
        return self.covariance.missed / self.ridge.unit / linalg.nonzero(self.ridge.trace)

    def effective_dimension(self) -> Array:
        return self.dimension

    def offsets(self, coefficients: Array) -> Array:
        return matmul(self.covariance.means, coefficients)

    def reference_covariances(self, modes: Modes) -> Array:
        assert self.covariance.reference is not None
        return matmul(self.covariance.reference, modes.outer_coefficients)

    def modes(self, inner: "PrimalView", count: int) -> Modes:
        """The top `count` modes. Those at or below the floor are zeros."""
        cross, views = inner.covariance.crosses[self.covariance.name], (self, inner)
        eps = linalg.epsilon(cross.dtype)
        with_inner, with_outer = matmul(cross, inner.whitener), matmul(cross.T, self.whitener)
        whitened = matmul(self.whitener.T, with_inner)
        outer_gain, inner_gain = (view._amplification(view.whitener).sum() for view in views)
        noises = [view.noise for view in views if view.covariance.from_gram]
        floors = [4 * eps * (1 + xp.sqrt(outer_gain * inner_gain))]
        floor = xp.stack(floors + [2 * xp.sqrt(noise) for noise in noises]).max()

        left, values, right = top_triplets(whitened, floor, count, bool(noises))
        left, right = pad_modes(left, count), pad_modes(right, count)
        # Rounding can put a correlation just past 1; the clip leaves its gradient alone.
        values = pad_modes(values - stop_gradient(xp.maximum(values - 1, 0)), count + 1)
        values = nan_unless(xp.isfinite(whitened).all(), values)
        coefficients = matmul(self.whitener, left), matmul(inner.whitener, right)

        blur = eps * (self._amplification(coefficients[0]) + inner._amplification(coefficients[1]))
        # A dropped direction that correlates with the other view was not null after all.
        overlooked = xp.maximum(self._lost_with(with_inner), inner._lost_with(with_outer))
        by_rounding = 30 * math.sqrt(eps) * (xp.sqrt(outer_gain) + xp.sqrt(inner_gain))
        error = xp.where(overlooked > 0.5 + by_rounding, xp.minimum(overlooked, 1), blur.max())
        diagnostics = diagnose(
            values[:count],
            values[count],
            floor=floor,
            blur=blur + 32 * eps,
            residual=error,
            converged=error < CONVERGED_BELOW,
            shortfall=self._shortfalls(inner, values, left, right),
        )
        return Modes(values[:count], *coefficients, right, right, diagnostics)

    def _shortfalls(self, inner: "PrimalView", values: Array, left: Array, right: Array) -> Array:
        """For this view and the inner one, how far a correlation would rise with more landmarks."""
        if not (self.covariance.from_gram or inner.covariance.from_gram):
            return xp.zeros(2, values.dtype)
        views, vectors, sigma = stop_gradient(((self, inner), (left, right), values[:-1]))
        variances = [view._variances(own) for view, own in zip(views, vectors, strict=True)]
        rows = views[0].rows
        by_chance = sum(xp.sqrt(variances[1 - i] * views[i].dimension / rows) for i in (0, 1))
        is_real = sigma > _ABOVE_CHANCE * by_chance

        def of(view: PrimalView, vectors: Array, own: Array, other: Array) -> Array:
            series = landmark_gains(vectors, sigma)
            # What the landmarks miss also lets each row fit a part of its own residual.
            missed, residual = view.missed_share, xp.maximum(other - sigma**2 * (2 - own), 0)
            fitted = missed / linalg.nonzero(missed + rows * view.ridge.relative)
            overfit = xp.sqrt(sigma**2 + fitted * residual) - sigma
            gains = xp.where(is_real, series + overfit, xp.where(rows <= _FEW_ROWS, overfit, 0))
            return xp.minimum(gains.max(), missed)

        return xp.stack([of(views[i], vectors[i], variances[i], variances[1 - i]) for i in (0, 1)])

    def _variances(self, vectors: Array) -> Array:
        """Those of the scores of whitened vectors, which the ridge keeps below 1."""
        penalties = self.ridge.absolute * xp.sum(matmul(self.whitener, vectors) ** 2, 0)
        return xp.maximum(xp.sum(vectors**2, 0) - penalties, 0)

    def _amplification(self, coefficients: Array) -> Array:
        """For each column, how much it magnifies a relative rounding error in the covariance."""
        variances, coefficients = stop_gradient((xp.diag(self.covariance.matrix), coefficients))
        return xp.sum((linalg.safe_sqrt(variances)[:, None] * coefficients) ** 2, 0)

    def _lost_with(self, cross: Array) -> Array:
        """The top correlation of a lost direction with whitened features, from their `cross`."""
        lost, cross = stop_gradient((self.lost, cross))
        return xp.sqrt(linalg.squared_norms(matmul(lost.T, cross)).max())


def landmark_gains(vectors: Array, strengths: Array) -> Array:
    """How far endless landmarks would raise the strength of each of these whitened modes."""
    # Landmarks and whitening are both triangular, so the first half of a mode's coordinates are
    # what half of the landmarks give. The last two doublings go on as a series.
    squares = vectors**2
    quarter, half = (xp.sqrt(squares[: len(squares) // parts].sum(0)) for parts in (4, 2))
    last, before = strengths * (1 - half), strengths * (half - quarter)
    return last * xp.minimum(last / xp.maximum(before - last, 1e-9), _MOST_DOUBLINGS)


@pytree
class FeatureRows:
    """A whitened view with its rows written out: the counterpart of `DualView` in feature space."""

    centered: Array
    whitener: Array

    def features(self) -> Array:
        return self.centered

    def principal_features(self) -> tuple[Array, Array]:
        values, vectors = factorize.eigh(matmul(self.centered.T, self.centered))
        return matmul(stop_gradient(self.centered), vectors), xp.maximum(values, 0)

    def whitened(self) -> Array:
        return matmul(self.centered, self.whitener)

    def project(self, columns: Array) -> Array:
        whitened = self.whitened()
        return matmul(whitened, matmul(whitened.T, columns))

    def leverages(self) -> Array:
        return xp.sum(self.whitened() ** 2, 1)

"""Kernels that see their rows through a fitted affine map."""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.kernels.sample import Ranking, Sample, centered_rows
from rjax.numerics import linalg
from rjax.numerics.checks import Valid
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static
from rjax.numerics.whitening import whitening


@pytree
class Wrapper(BaseKernel):
    """A kernel that leaves to `kernel` whatever does not depend on how rows are mapped."""

    kernel: BaseKernel

    @property
    def ignores_offsets(self) -> bool:
        return True

    def check(self, name: str, rows: Array) -> Valid:
        return self.kernel.check(name, rows)

    def fitted_bandwidth(self) -> ArrayLike | None:
        return self.kernel.fitted_bandwidth()

    def feature_count(self, width: int) -> int | None:
        return self.kernel.feature_count(width)

    def fourier_count(self, width: int, size: int) -> int | None:
        return self.kernel.fourier_count(width, size)


@pytree
class Affine(Wrapper):
    """`kernel` on (rows − centre) · `factor`, a vector or a matrix.

    With `reduced_only`, the centre is there to save digits and is no part of the kernel's value.
    """

    centre: Array  # spelled as in saved files
    factor: Array | None = None
    reduced_only: bool = static(default=False)

    def apply(self, rows: Array, dtype: np.dtype) -> Array:
        rows = rows.astype(dtype) - self.centre.astype(dtype)
        if self.factor is None:
            return rows
        factor = self.factor.astype(dtype)
        return rows * factor if factor.ndim == 1 else matmul(rows, factor)

    def fit_inner(self, sample: Sample, ranking: Ranking | None = None) -> "Affine":
        inner = self.kernel.fit(sample.then(lambda rows: self.apply(rows, sample.dtype), ranking))
        return dataclasses.replace(self, kernel=inner)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        if reduced or not self.reduced_only:
            a, b = self.apply(a, dtype), self.apply(b, dtype)
        return self.kernel.gram(a, b, dtype, reduced=reduced)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return self.kernel.diagonal(self.apply(rows, dtype), dtype)

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        return self.kernel.features(self.apply(rows, dtype), dtype)

    def with_fourier_features(self, key: Array, width: int, size: int, dtype: np.dtype) -> "Affine":
        inner = self.kernel.with_fourier_features(key, width, size, dtype)
        return dataclasses.replace(self, kernel=inner)


class Rescaling(Wrapper):
    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.kernel, BaseKernel):
            raise ValueError(f"kernel: {name} takes a kernel such as RBF(), not {self.kernel!r}")
        if self.kernel.compares_labels:
            raise ValueError(f"kernel: {name} cannot rescale the labels of {self.kernel!r}")

    @abc.abstractmethod
    def _factor(self, centered: Sample, scaling: Array) -> Array:
        """The map to apply after centring, given the one that z-scores each column."""

    def _ranking(self, fitted: Affine) -> Ranking | None:
        """The stand-in for the fitted map by which a subsample orders its rows; see `Sample`."""
        return lambda rows, weights: fitted.apply(rows, weights.dtype)

    def fit(self, sample: Sample) -> Affine:
        center = sample.column_means()
        scaling = linalg.safe_reciprocal(sample.column_deviations(center))
        centered = sample.then(lambda rows: rows.astype(sample.dtype) - center)
        fitted = Affine(self.kernel, center, self._factor(centered, scaling))
        return fitted.fit_inner(sample, self._ranking(fitted))

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must be fitted first")


@pytree
class Standardized(Rescaling):
    """`kernel` on z-scored columns, so that no few coordinates dominate. Constant ones drop out."""

    def _factor(self, centered: Sample, scaling: Array) -> Array:
        return scaling

    def _ranking(self, fitted: Affine) -> Ranking:
        return _own_zscores


@pytree
class Normalized(Rescaling):
    """`kernel` on centred rows whose variances sum to 1."""

    def _factor(self, centered: Sample, scaling: Array) -> Array:
        total = jnp.sum(linalg.safe_reciprocal(scaling) ** 2)
        return jnp.ones_like(scaling) * linalg.safe_reciprocal(linalg.safe_sqrt(total))

    def _ranking(self, fitted: Affine) -> None:
        return None


@pytree
class Whitened(Rescaling):
    """`kernel` on rows with identity covariance, which makes it invariant to any affine map.

    Directions that hold only noise are amplified as much as the rest.
    """

    def _factor(self, centered: Sample, scaling: Array) -> Array:
        # The second pass removes the error of the first, which grows with the condition number.
        return _whiten_further(centered, _whiten_further(centered, jnp.diag(scaling)))


def _own_zscores(rows: Array, weights: Array) -> Array:
    live = weights[:, None] > 0
    rows = rows.astype(weights.dtype)
    centered = jnp.where(live, centered_rows(rows - rows[jnp.argmax(weights)], weights), 0)
    centered = centered / linalg.unit_of(jnp.abs(centered).max(0))
    return centered * linalg.safe_reciprocal(jnp.sqrt(matmul(weights, centered**2)))


def _whiten_further(centered: Sample, factor: Array) -> Array:
    def second_moment(rows: Array, weights: Array) -> Array:
        mapped = jnp.hstack([matmul(rows, factor), jnp.ones_like(rows[:, :1])])
        return matmul(mapped.T * weights, mapped)

    # The column of ones measures what rounding left of the mean.
    moment = centered.total(second_moment)
    covariance = moment[:-1, :-1] - jnp.outer(moment[-1, :-1], moment[-1, :-1])
    return matmul(factor, whitening(covariance).matrix)

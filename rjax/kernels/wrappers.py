"""Kernels that wrap another: they rescale its rows, or freeze it once it is fitted."""

import abc
from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid
from rjax.inputs.rows import Rows
from rjax.inputs.tables import Names, plain
from rjax.inputs.views import Expected, checked_view, in_numbers
from rjax.kernels.base import BaseKernel
from rjax.kernels.sample import Ranking, Sample, centered_rows
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.batches import Batch
from rjax.numerics.derivatives import nan_unless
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

    def feature_count(self, width: int) -> int | None:
        return self.kernel.feature_count(width)

    def fourier_count(self, width: int, size: int) -> int | None:
        return self.kernel.fourier_count(width, size)

    def default_landmarks(self, width: int) -> int:
        return self.kernel.default_landmarks(width)


@pytree
class FittedKernel(Wrapper):
    """A kernel that learns nothing more from data, as `fit_kernel` and every routing give it.

    It can be passed as `kernel` anywhere. Call it on rows (n, d) and (m, d) for their Gram matrix.

    Example:
        >>> import numpy as np, rjax
        >>> fitted = rjax.fit_kernel([0.0, 1.0, 3.0])
        >>> print(np.asarray(fitted([0.0], [0.0, 2.0])).round(3))
        [[1.    0.607]]
    """

    stored_as = "fitted"
    origin: Array | None
    width: int = static()
    dtype: str = static()
    names: Names | None = None

    def __repr__(self) -> str:
        return f"FittedKernel(width={self.width}, bandwidth={self.bandwidth})"

    @eager
    def __call__(self, a: ArrayLike, b: ArrayLike | None = None) -> Array:
        rows, valid = self.accept("a", a)
        others, also_valid = (rows, True) if b is None else self.accept("b", b)
        return _whole_gram(self, rows, others, valid & also_valid)

    @property
    def bandwidth(self) -> ArrayLike | None:
        """The bandwidth in use, `scale` included; of a sum, that of its first term with one."""
        return self.fitted_bandwidth()

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the fitted columns, if the rows were a DataFrame."""
        return None if self.names is None else self.names.columns

    def expected(self) -> Expected:
        labels, classes = self.compares_labels, self.label_classes
        return Expected(self.origin, self.width, labels, classes, names=self.names)

    @staticmethod
    def of(kernel: BaseKernel, rows: Rows, name: str) -> "FittedKernel":
        """Around a kernel that has been fitted to this view."""
        width, names = rows.views[name].shape[1], rows.names.get(name)
        return FittedKernel(kernel, rows.origins[name], width, rows.dtype.name, names)

    def accept(self, name: str, data: ArrayLike) -> tuple[Array, Valid]:
        """New rows (n, d), read as the fitted ones were, and whether they are valid."""
        expected = self.expected()
        rows, _, valid = checked_view(
            name, in_numbers(name, data, plain(name, data), expected), expected
        )
        return rows, valid

    def fit(self, sample: Sample) -> BaseKernel:
        return self.kernel

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return xp.asarray(self.kernel.gram(a, b, dtype, reduced=reduced))


@compiled()
def _whole_gram(kernel: FittedKernel, a: Array, b: Array, valid: Valid) -> Array:
    return nan_unless(valid, kernel.gram(a, b, np.dtype(kernel.dtype), reduced=False))


@pytree
class Affine(Wrapper):
    """`kernel` on (rows − centre) · `factor`, a vector or a matrix.

    With `reduced_only`, the centre is there to save digits and is no part of the kernel's value.
    """

    stored_as = "affine"
    centre: Array  # spelled as in saved files
    factor: Array | None = None
    reduced_only: bool = static(default=False)

    def apply(self, rows: Array, dtype: np.dtype) -> Array:
        rows = xp.asarray(rows, dtype) - xp.asarray(self.centre, dtype)
        if self.factor is None:
            return rows
        factor = xp.asarray(self.factor, dtype)
        return rows * factor if factor.ndim == 1 else matmul(rows, factor)

    def fit_inner(self, sample: Sample, ranking: Ranking | None = None) -> "Affine":
        mapped = sample.then(lambda rows: self.apply(rows, sample.dtype), ranking)
        return self.but(kernel=self.kernel.fit(mapped))

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        if reduced or not self.reduced_only:
            a, b = self.apply(a, dtype), self.apply(b, dtype)
        return self.kernel.gram(a, b, dtype, reduced=reduced)

    def gram_by_scale(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array
    ) -> Callable[[Array], Array]:
        a, b = self.apply(a, dtype), self.apply(b, dtype)
        return self.kernel.gram_by_scale(a, b, dtype, narrowest)

    def in_bandwidths(self, a: Array, b: Array, dtype: np.dtype) -> Array | None:
        return self.kernel.in_bandwidths(self.apply(a, dtype), self.apply(b, dtype), dtype)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return self.kernel.diagonal(self.apply(rows, dtype), dtype)

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        return self.kernel.features(self.apply(rows, dtype), dtype)

    def with_fourier_features(
        self, seed: Array, width: int, size: int, dtype: np.dtype
    ) -> "Affine":
        return self.but(kernel=self.kernel.with_fourier_features(seed, width, size, dtype))


class Rescaling(Wrapper):
    """A kernel that is fitted by becoming `Affine`. Columns that are constant drop out."""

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

    @property
    def learns_scale(self) -> bool:
        return True

    def fit(self, sample: Sample) -> Affine:
        center, scaling = sample.column_means, linalg.safe_reciprocal(sample.column_deviations())
        centered = sample.then(lambda rows: xp.asarray(rows, sample.dtype) - center)
        fitted = Affine(self.kernel, center, self._factor(centered, scaling))
        return fitted.fit_inner(sample, self._ranking(fitted))

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must be fitted first")


@pytree
class Standardized(Rescaling):
    """`kernel` on z-scored columns, so that no few coordinates dominate. Constant ones drop out.

    Args:
        kernel: Any kernel on numbers.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([0.0, 500.0], kernel=rjax.Standardized(rjax.Linear()))[0]))
        [ 1. -1.]
    """

    stored_as = "standardized"

    def _factor(self, centered: Sample, scaling: Array) -> Array:
        return scaling

    def _ranking(self, fitted: Affine) -> Ranking:
        return _own_zscores


@pytree
class Normalized(Rescaling):
    """`kernel` on centred rows whose variances sum to 1."""

    stored_as = "normalized"

    def _factor(self, centered: Sample, scaling: Array) -> Array:
        total = xp.sum(linalg.safe_reciprocal(scaling) ** 2)
        return xp.ones_like(scaling) * linalg.safe_reciprocal(linalg.safe_sqrt(total))

    def _ranking(self, fitted: Affine) -> None:
        return None


@pytree
class Whitened(Rescaling):
    """`kernel` on rows with identity covariance, which makes it invariant to any affine map.

    Directions that hold only noise are amplified as much as the rest.

    Args:
        kernel: Any kernel on numbers.

    Example:
        >>> import numpy as np, rjax
        >>> rows, kernel = np.random.default_rng(0).normal(size=(9, 2)), rjax.Whitened(rjax.RBF())
        >>> grams = [rjax.gram(rows @ mix, kernel=kernel) for mix in (np.eye(2), [[3, 1], [0, 2]])]
        >>> np.allclose(*grams, atol=1e-5)
        True
    """

    stored_as = "whitened"

    def _factor(self, centered: Sample, scaling: Array) -> Array:
        # The second pass removes the error of the first, which grows with the condition number.
        return _whiten_further(centered, _whiten_further(centered, xp.diag(scaling)))


def _own_zscores(rows: Array, weights: Array) -> Array:
    live = weights[:, None] > 0
    rows = rows.astype(weights.dtype)
    centered = xp.where(live, centered_rows(rows - rows[xp.argmax(weights)], weights), 0)
    centered = centered / linalg.unit_of(xp.abs(centered).max(0))
    return centered * linalg.safe_reciprocal(xp.sqrt(matmul(weights, centered**2)))


def _whiten_further(centered: Sample, factor: Array) -> Array:
    def second_moment(batch: Batch) -> Array:
        mapped = xp.hstack([matmul(batch.rows, factor), xp.ones_like(batch.rows[:, :1])])
        return matmul(mapped.T * batch.weights, mapped)

    # The column of ones measures what rounding left of the mean.
    moment = centered.fold(second_moment, None, light=False)
    covariance = moment[:-1, :-1] - xp.outer(moment[-1, :-1], moment[-1, :-1])
    return matmul(factor, whitening(covariance).matrix)

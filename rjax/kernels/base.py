"""What every kernel provides, and the sum of two."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.sample import Sample
from rjax.numerics.checks import Valid
from rjax.numerics.pytree import pytree


class BaseKernel(abc.ABC):
    """A kernel is an immutable pytree. `fit` returns one that has nothing left to learn.

    These methods serve the solvers, and are not public: `rjax.fit_kernel` and `rjax.gram` are.
    """

    @property
    def compares_labels(self) -> bool:
        """Whether rows are tested for equality, and so must reach the kernel unrounded."""
        return False

    @property
    def ignores_offsets(self) -> bool:
        """Whether moving all rows by one vector leaves the centred Gram matrix as it is."""
        return False

    def check(self, name: str, rows: Array) -> Valid:
        """Check the kernel's parameters, and that it can take the rows of the view `name`."""
        return True

    def fit(self, sample: Sample) -> "BaseKernel":
        return self

    def fit_span(self, sample: Sample) -> "BaseKernel":
        """`fit` for a ridge of 0, where any features with the same span give the same result."""
        return self.fit(sample)

    def fitted_bandwidth(self) -> ArrayLike | None:
        return None

    @abc.abstractmethod
    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        """k(aᵢ, bⱼ). If `reduced`, terms that centring removes may be left out to save digits."""

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        """The diagonal of the reduced Gram matrix."""
        return jax.vmap(lambda row: self.gram(row, row, dtype, reduced=True)[0, 0])(rows[:, None])

    def feature_count(self, width: int) -> int | None:
        """The number of explicit features for rows of this width; None if there is no end."""
        return None

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        raise NotImplementedError(f"{self!r} has no finite features")

    def fourier_count(self, width: int, size: int) -> int | None:
        """The number of features of `with_fourier_features`; None if the kernel has none."""
        return self.feature_count(width)

    def with_fourier_features(
        self, key: Array, width: int, size: int, dtype: np.dtype
    ) -> "BaseKernel":
        """A kernel with finite features that approximates this fitted one."""
        return self

    def __add__(self, other: "BaseKernel") -> "Sum":
        return Sum(self, other) if isinstance(other, BaseKernel) else NotImplemented


@pytree
class Sum(BaseKernel):
    """k₁ + k₂, written `a + b`."""

    first: BaseKernel
    second: BaseKernel

    def __repr__(self) -> str:
        return f"{self.first!r} + {self.second!r}"

    @property
    def compares_labels(self) -> bool:
        return self.first.compares_labels or self.second.compares_labels

    @property
    def ignores_offsets(self) -> bool:
        return self.first.ignores_offsets and self.second.ignores_offsets

    def check(self, name: str, rows: Array) -> Valid:
        return self.first.check(name, rows) & self.second.check(name, rows)

    def fit(self, sample: Sample) -> "Sum":
        return Sum(self.first.fit(sample), self.second.fit(sample))

    def fit_span(self, sample: Sample) -> "Sum":
        return Sum(self.first.fit_span(sample), self.second.fit_span(sample))

    def fitted_bandwidth(self) -> ArrayLike | None:
        first = self.first.fitted_bandwidth()
        return self.second.fitted_bandwidth() if first is None else first

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        first = self.first.gram(a, b, dtype, reduced=reduced)
        return first + self.second.gram(a, b, dtype, reduced=reduced)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return self.first.diagonal(rows, dtype) + self.second.diagonal(rows, dtype)

    def feature_count(self, width: int) -> int | None:
        return _add_counts(self.first.feature_count(width), self.second.feature_count(width))

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        return jnp.hstack([self.first.features(rows, dtype), self.second.features(rows, dtype)])

    def fourier_count(self, width: int, size: int) -> int | None:
        return _add_counts(
            self.first.fourier_count(width, size), self.second.fourier_count(width, size)
        )

    def with_fourier_features(self, key: Array, width: int, size: int, dtype: np.dtype) -> "Sum":
        first_key, second_key = jax.random.split(key)
        return Sum(
            self.first.with_fourier_features(first_key, width, size, dtype),
            self.second.with_fourier_features(second_key, width, size, dtype),
        )


def _add_counts(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second

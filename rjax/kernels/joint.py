"""A kernel on two views, side by side."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.views import NUMBERS, Expected
from rjax.kernels.base import DIAGONAL_ROWS, BaseKernel, add_counts
from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.backend import xp
from rjax.numerics.batches import map_batches
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static


@pytree
class Joint(BaseKernel):
    """a + b + ab, for fitted kernels a on the first `width` columns and b on the rest.

    Each is divided by its mean diagonal, in `sizes`. Two with finite features give a + b alone, so
    that a linear model stays one.
    """

    first: BaseKernel
    second: BaseKernel
    width: int = static()
    sizes: tuple[ArrayLike, ArrayLike] = (1.0, 1.0)

    def expected(self) -> Expected:
        return NUMBERS

    def fit(self, sample: Sample) -> "Joint":
        def diagonals(rows: Array) -> Array:
            return xp.stack([xp.diag(gram) for gram in self._grams(rows, rows, sample.dtype)], 1)

        means = sample.mean(lambda rows: map_batches(diagonals, rows, DIAGONAL_ROWS))
        return self.but(sizes=tuple(linalg.nonzero(means)))

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        first, second = (
            g / size for g, size in zip(self._grams(a, b, dtype), self.sizes, strict=True)
        )
        return first + second + (first * second if self.feature_count(a.shape[1]) is None else 0)

    def feature_count(self, width: int) -> int | None:
        first, second = self.first, self.second
        return add_counts(first.feature_count(self.width), second.feature_count(width - self.width))

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        parts = zip(self._by_columns(rows), self.sizes, strict=True)
        return xp.hstack([k.features(part, dtype) / xp.sqrt(size) for (k, part), size in parts])

    def _by_columns(self, rows: Array) -> list[tuple[BaseKernel, Array]]:
        return [(self.first, rows[:, : self.width]), (self.second, rows[:, self.width :])]

    def _grams(self, a: Array, b: Array, dtype: np.dtype) -> list[Array]:
        # A product needs whole Gram matrices, and only the features of `Linear` are centred.
        return [
            matmul(kernel.features(left, dtype), kernel.features(right, dtype).T)
            if kernel.feature_count(left.shape[1]) == left.shape[1]
            else kernel.gram(left, right, dtype, reduced=False)
            for (kernel, left), (_, right) in zip(
                self._by_columns(a), self._by_columns(b), strict=True
            )
        ]

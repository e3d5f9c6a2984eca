"""Kernels on rows of labels, which are compared as they are and never rounded."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import require_count
from rjax.kernels.base import BaseKernel
from rjax.kernels.radial import Decaying
from rjax.kernels.sample import Sample
from rjax.numerics.backend import xp
from rjax.numerics.batches import pairwise
from rjax.numerics.median import middle_distance
from rjax.numerics.pytree import pytree, static


@pytree
class Delta(BaseKernel):
    """k(a, b) = 1 if the rows are equal, else 0.

    Args:
        classes: If given, labels are 0 to classes − 1, and the kernel has finite one-hot features:
            classes^d of them for rows of d labels.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([7, 2, 7], kernel=rjax.Delta())[0]))
        [1. 0. 1.]
    """

    stored_as = "delta"
    classes: int | None = static(default=None)

    def __post_init__(self) -> None:
        if self.classes is not None:
            require_count("kernel: the classes of Delta", self.classes)

    @property
    def compares_labels(self) -> bool:
        return True

    @property
    def label_classes(self) -> int | None:
        return self.classes and int(self.classes)

    @property
    def has_bandwidth(self) -> bool:
        return False

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return (_mismatches(a, b) == 0).astype(dtype) - int(reduced)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return xp.zeros(len(rows), dtype)

    def feature_count(self, width: int) -> int | None:
        return None if self.classes is None else int(self.classes) ** width

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        assert self.classes is not None
        places = self.classes ** np.arange(rows.shape[1])
        word = xp.sum(rows.astype(np.int32) * places.astype(np.int32), 1, dtype=np.int32)
        words = xp.arange(int(self.classes) ** rows.shape[1], dtype=np.int32)
        return (word[:, None] == words).astype(dtype)


@pytree
class Hamming(Decaying):
    """k(a, b) = exp(−m / s), where the rows differ in m columns and s = `bandwidth` · `scale`.

    Args:
        bandwidth: None is the median of the non-zero m.
        scale: Multiplies the bandwidth.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([[1, 2], [1, 9]], kernel=rjax.Hamming())[0]).round(3))
        [1.    0.368]
    """

    stored_as = "hamming"
    bandwidth: ArrayLike | None = None
    scale: ArrayLike = 1.0

    @property
    def compares_labels(self) -> bool:
        return True

    def fit(self, sample: Sample) -> BaseKernel:
        bandwidth = self.bandwidth
        if bandwidth is None:
            rows, weights = sample.pairs_for_median()
            counts = _mismatches(rows, rows).astype(sample.dtype)
            bandwidth = middle_distance(counts**2, weights)
        return self.frozen_at(bandwidth, sample.dtype)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        exponent = self._exponent(a, b, dtype)
        return xp.expm1(exponent) if reduced else xp.exp(exponent)

    def gram_by_scale(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array
    ) -> Callable[[Array], Array]:
        exponent = self._exponent(a, b, dtype)
        return lambda scale: xp.expm1(exponent / scale)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return xp.zeros(len(rows), dtype)

    def _exponent(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return -_mismatches(a, b).astype(dtype) / xp.asarray(self.bandwidth, dtype)


def _mismatches(a: Array, b: Array) -> Array:
    """The number of columns in which two rows of labels differ."""

    def count(a: Array, b: Array) -> Array:
        with jax.numpy_dtype_promotion("standard"):
            return xp.sum(a != b, -1, dtype=np.int32)

    return pairwise(count, a, b)

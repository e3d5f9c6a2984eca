"""Kernels on rows of labels, which are compared as they are and never rounded."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.kernels.distances import mismatches
from rjax.kernels.median import median_mismatches
from rjax.kernels.radial import Decaying
from rjax.kernels.sample import Sample
from rjax.numerics.checks import Valid, require_count, require_entries
from rjax.numerics.pytree import pytree, static


@pytree
class Delta(BaseKernel):
    """k(a, b) = 1 if the rows are equal, else 0.

    With `classes`, labels are 0 to classes − 1, and the kernel has finite one-hot features:
    classes^d of them for rows of d labels.
    """

    classes: int | None = static(default=None)

    def __post_init__(self) -> None:
        if self.classes is not None:
            require_count("kernel: the classes of Delta", self.classes)

    @property
    def compares_labels(self) -> bool:
        return True

    def check(self, name: str, rows: Array) -> Valid:
        if self.classes is None:
            return True
        problem = f"a label that is not one of the classes 0 to {self.classes - 1}"
        return require_entries(name, rows, problem, _is_class, int(self.classes))

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return (mismatches(a, b) == 0).astype(dtype) - int(reduced)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return jnp.zeros(len(rows), dtype)

    def feature_count(self, width: int) -> int | None:
        return None if self.classes is None else int(self.classes) ** width

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        assert self.classes is not None
        places = self.classes ** np.arange(rows.shape[1])
        word = jnp.sum(rows.astype(jnp.int32) * places.astype(np.int32), 1, dtype=jnp.int32)
        return jax.nn.one_hot(word, int(self.classes) ** rows.shape[1], dtype=dtype)


@pytree
class Hamming(Decaying):
    """k(a, b) = exp(−m / s), where the rows differ in m columns and s = `bandwidth` · `scale`.

    A `bandwidth` of None is the median of the non-zero m.
    """

    bandwidth: ArrayLike | None = None
    scale: ArrayLike = 1.0

    @property
    def compares_labels(self) -> bool:
        return True

    def fit(self, sample: Sample) -> BaseKernel:
        bandwidth = median_mismatches(sample) if self.bandwidth is None else self.bandwidth
        return self._frozen_at(bandwidth, sample.dtype)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        exponent = self.exponent(a, b, dtype)
        return jnp.expm1(exponent) if reduced else jnp.exp(exponent)

    def exponent(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return -mismatches(a, b).astype(dtype) / jnp.asarray(self.bandwidth, dtype)


def _is_class(labels: Array, classes: int) -> Array:
    whole = labels.astype(jnp.int32)
    return (whole >= 0) & (whole < classes) & (whole.astype(labels.dtype) == labels)

"""Kernels of the dot product. Both have finite features."""

import collections
import functools
import itertools
import math

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, require_count, require_scalar
from rjax.kernels.base import BaseKernel
from rjax.kernels.sample import Sample
from rjax.kernels.wrappers import Affine
from rjax.numerics import linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul, squared_norms
from rjax.numerics.pytree import pytree, static


@pytree
class Linear(BaseKernel):
    """k(a, b) = a·b, which gives classical CCA.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([1.0, 3.0], kernel=rjax.Linear())[1]))
        [3. 9.]
    """

    stored_as = "linear"

    @property
    def has_bandwidth(self) -> bool:
        return False

    @property
    def ignores_offsets(self) -> bool:
        return True

    def fit(self, sample: Sample) -> Affine:
        return Affine(self, stop_gradient(sample.column_means), reduced_only=True)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return matmul(a.astype(dtype), b.astype(dtype).T)

    def feature_count(self, width: int) -> int:
        return width

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        return xp.asarray(rows, dtype)


@pytree
class Polynomial(BaseKernel):
    """k(a, b) = (a·b / length² + offset)^degree.

    Args:
        degree: The highest power.
        offset: Weights the lower powers; 0 leaves them out.
        length: None is the root mean square norm of the rows, so that their unit does not matter.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([1.0, 3.0], kernel=rjax.Polynomial(2, length=1.0))[0]))
        [ 4. 16.]
    """

    stored_as, length_field = "polynomial", "length"
    degree: int = static(default=2)
    offset: ArrayLike = 1.0
    length: ArrayLike | None = None

    def __post_init__(self) -> None:
        require_count("kernel: the degree of Polynomial", self.degree)

    @property
    def has_bandwidth(self) -> bool:
        return False

    def check(self, name: str) -> Valid:
        valid = require_scalar(f"the offset of the kernel on {name}", self.offset, zero_ok=True)
        if self.length is None:
            return valid
        return valid & require_scalar(f"the length of the kernel on {name}", self.length)

    def fit(self, sample: Sample) -> "Polynomial":
        if self.length is not None:
            return self
        mean_square = sample.mean(lambda rows: squared_norms(rows)[:, None])[0]
        return self.but(length=linalg.nonzero(linalg.safe_sqrt(mean_square)))

    def fit_span(self, sample: Sample) -> Affine:
        # With all lower powers present, centring keeps the span, and stops x² from mimicking x.
        center = xp.where(xp.asarray(self.offset) > 0, sample.column_means, 0)
        return Affine(self, stop_gradient(center)).fit_inner(sample)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        products = matmul(self._scaled(a, dtype), self._scaled(b, dtype).T)
        return (products + xp.asarray(self.offset, dtype)) ** int(self.degree)

    def feature_count(self, width: int) -> int:
        return math.comb(width + self.degree, self.degree) - 1

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        root = linalg.safe_sqrt(xp.asarray(self.offset, dtype))
        padded = xp.hstack([xp.full((len(rows), 1), root), self._scaled(rows, dtype)])
        columns, multiplicity = _monomials(padded.shape[1], self.degree)
        factors = (padded[:, column] for column in columns.T)
        return functools.reduce(xp.multiply, factors, xp.asarray(np.sqrt(multiplicity), dtype))

    def _scaled(self, rows: Array, dtype: np.dtype) -> Array:
        return rows.astype(dtype) / xp.asarray(self.length, dtype)


def _monomials(width: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Each monomial's columns and multinomial coefficient, but for the constant one."""
    terms = list(itertools.combinations_with_replacement(range(width), degree))[1:]
    repeats = [math.prod(map(math.factorial, collections.Counter(t).values())) for t in terms]
    return np.array(terms, np.int32), math.factorial(degree) / np.array(repeats, float)

"""A kernel fitted to a view, with its bandwidth and scaling frozen."""

import dataclasses

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.kernels.rescaled import Wrapper
from rjax.kernels.rows import checked_rows
from rjax.kernels.sample import Sample
from rjax.numerics.checks import Valid
from rjax.numerics.control import nan_unless
from rjax.numerics.pytree import pytree, static


@pytree
class FittedKernel(Wrapper):
    """A kernel that learns nothing more from data. It can be passed as `kernel` anywhere.

    Call it on rows (n, d) and (m, d) for their Gram matrix.
    """

    origin: Array | None
    width: int = static()
    dtype: str = static()

    def __repr__(self) -> str:
        return f"FittedKernel(width={self.width}, bandwidth={self.bandwidth})"

    def __call__(self, a: ArrayLike, b: ArrayLike | None = None) -> Array:
        rows, valid = self.accept("a", a)
        others, also_valid = (rows, True) if b is None else self.accept("b", b)
        gram = self.gram(rows, others, np.dtype(self.dtype), reduced=False)
        return nan_unless(valid & also_valid, gram)

    @property
    def bandwidth(self) -> ArrayLike | None:
        """The bandwidth in use, `scale` included; of a sum, that of its first term with one."""
        return self.fitted_bandwidth()

    @property
    def compares_labels(self) -> bool:
        return self.kernel.compares_labels

    def accept(self, name: str, data: ArrayLike) -> tuple[Array, Valid]:
        """Check new rows, and measure them from the origin of the fitted ones."""
        return checked_rows(name, data, self, self.origin)

    def check(self, name: str, rows: Array) -> Valid:
        if rows.shape[1] != self.width:
            raise ValueError(
                f"{name} has {rows.shape[1]} columns, but was fitted with {self.width}"
            )
        return self.kernel.check(name, rows)

    def fit(self, sample: Sample) -> BaseKernel:
        return self.kernel

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return self.kernel.gram(a, b, dtype, reduced=reduced)


def without_origin(kernel: BaseKernel) -> BaseKernel:
    """The same kernel, for rows that are already measured from its origin."""
    return dataclasses.replace(kernel, origin=None) if isinstance(kernel, FittedKernel) else kernel

"""A kernel around the user's own function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import Valid, all_of, as_array, namespace, require
from rjax.kernels.base import BaseKernel
from rjax.numerics.backend import xp
from rjax.numerics.batches import in_few_lengths, pairwise
from rjax.numerics.pytree import pytree, static


@pytree
class Kernel(BaseKernel):
    """k(a, b) = `fn(a, b, params)`, or `fn(a, b)` when there are no `params`.

    Args:
        fn: A JAX function from two float rows of shape (d,) to a scalar. It must be symmetric and
            positive semi-definite.
        params: Any pytree of arrays; `vmap` and `grad` reach it.

    Example:
        >>> import jax.numpy as jnp, numpy as np, rjax
        >>> laplace = rjax.Kernel(lambda a, b, width: jnp.exp(-jnp.abs(a - b).sum() / width), 2.0)
        >>> print(np.asarray(rjax.gram([0.0, 2.0], kernel=laplace)[0]).round(3))
        [1.    0.368]
    """

    fn: Callable[..., Array] = static()
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"kernel: Kernel takes a function of two rows, not {self.fn!r}")

    def check(self, name: str) -> Valid:
        message = f"the params of the kernel on {name} hold NaN or infinity"
        leaves = (as_array("params", leaf) for leaf in jax.tree.leaves(self.params))
        return all_of(require(namespace(leaf).isfinite(leaf).all(), message) for leaf in leaves)

    @property
    def has_bandwidth(self) -> bool:
        return False

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return xp.asarray(_gram(self, in_few_lengths(a, dtype), in_few_lengths(b, dtype)))[
            : len(a), : len(b)
        ]

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return xp.asarray(_diagonal(self, in_few_lengths(rows, dtype)))[: len(rows)]

    def _entry(self, row: Array, other: Array) -> Array:
        params = () if self.params is None else (self.params,)
        with jax.default_matmul_precision("highest"):  # accelerators default to too few bits
            value = self.fn(row, other, *params)
        if jnp.shape(value) != ():
            raise ValueError(f"kernel: fn must return a scalar, not shape {jnp.shape(value)}")
        return jnp.asarray(value, row.dtype)


# The function is written for JAX, so these two are compiled even when the rest is on the host.
@jax.jit
def _gram(kernel: Kernel, a: Array, b: Array) -> Array:
    return pairwise(jnp.vectorize(kernel._entry, signature="(d),(d)->()"), a, b)


@jax.jit
def _diagonal(kernel: Kernel, rows: Array) -> Array:
    return jax.vmap(kernel._entry)(rows, rows)

"""A kernel around the user's own function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.kernels.base import BaseKernel
from rjax.numerics.batches import pairwise
from rjax.numerics.checks import Valid, all_of, evaluate_now, require
from rjax.numerics.pytree import pytree, static


@pytree
class Kernel(BaseKernel):
    """k(a, b) = `fn(a, b, params)`, or `fn(a, b)` when there are no `params`.

    `fn` maps two float rows of shape (d,) to a scalar, and must be symmetric and positive
    semi-definite. `params` is any pytree of arrays; `vmap` and `grad` reach it.
    """

    fn: Callable[..., Array] = static()
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"kernel: Kernel takes a function of two rows, not {self.fn!r}")

    def check(self, name: str, rows: Array) -> Valid:
        message = f"the params of the kernel on {name} hold NaN or infinity"
        return all_of(
            require(evaluate_now(lambda leaf: jnp.isfinite(leaf).all(), leaf), message)
            for leaf in jax.tree.leaves(self.params)
        )

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        def entry(row: Array, other: Array) -> Array:
            value = self.fn(row, other) if self.params is None else self.fn(row, other, self.params)
            if jnp.shape(value) != ():
                raise ValueError(f"kernel: fn must return a scalar, not shape {jnp.shape(value)}")
            return jnp.asarray(value, dtype)

        return pairwise(entry, a.astype(dtype), b.astype(dtype))

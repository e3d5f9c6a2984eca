"""What stands in for the kernel on Y in a causal routing: a note of how gradients were taken."""

from typing import Any

import numpy as np
from jax import Array

from rjax.inputs.views import Expected
from rjax.kernels.base import BaseKernel
from rjax.numerics.pytree import pytree, static


@pytree
class Gradients(BaseKernel):
    """The view holds gradients in H, one or more side by side in each row.

    Attributes:
        metric: "covariance", "logits", "identity" or "matrix"; None if the user gave the gradients.
        matrix: The metric, if it is one.
        cotangents: The number that was asked for, if any.
    """

    stored_as = "gradients"
    metric: str | None = static(default=None)
    matrix: Any = None
    cotangents: int | None = static(default=None)

    @property
    def has_bandwidth(self) -> bool:
        return False

    def expected(self) -> Expected:
        return Expected(may_vanish=True)

    def feature_count(self, width: int) -> int:
        return width

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        raise ValueError("a causal routing has no kernel on y; it has a metric")

"""The weights of rows: checked, and as shares of the whole."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics import checks
from rjax.numerics.arguments import as_numbers
from rjax.numerics.checks import Valid
from rjax.numerics.collectives import Axes, max_across, part_count, sum_across
from rjax.numerics.control import is_traced


def checked_weights(weights: Any, rows: int, dtype: np.dtype) -> tuple[Array | None, Valid]:
    if weights is None:
        return None, True
    weights = as_numbers("weights", weights)
    if weights.shape != (rows,):
        raise ValueError(f"weights must have shape ({rows},), not {weights.shape}")
    if is_traced(weights):
        weights = jnp.asarray(weights, dtype)
    else:
        weights = checks.evaluate_now(jnp.asarray, weights, dtype)
    valid = require_weights(weights)
    some = checks.evaluate_now(jnp.any, weights)
    return weights, valid & checks.require(some, "weights are all zero")


def require_weights(weights: Any) -> Valid:
    """Each must be finite, and not negative."""
    valid = checks.require_finite("weights", weights)
    return valid & checks.require_entries(
        "weights", weights, "a negative value", jnp.greater_equal, 0
    )


def normalize(weights: Array | None, dtype: np.dtype, axes: Axes = ()) -> Array | None:
    if weights is None:
        return None
    weights = _present(weights).astype(dtype) / max_across(weights.max(), axes).astype(dtype)
    return weights / sum_across(weights.sum(), axes)


@jax.jit(static_argnums=(1, 2, 3))
def row_shares(weights: Array | None, rows: int, dtype: np.dtype, axes: Axes = ()) -> Array:
    """The weights summing to 1, written out even if they are equal. `rows` counts all devices'."""
    shares = normalize(weights, dtype, axes)
    return jnp.full(rows // part_count(axes), 1 / rows, dtype) if shares is None else shares


def counted_rows(weights: Array, axes: Axes = ()) -> Array:
    """The number of rows that weights stand for: their sum, but at least those that are present."""
    present = jnp.count_nonzero(weights).astype(weights.dtype)
    return jnp.maximum(*sum_across((_present(weights).sum(), present), axes))


def _present(weights: Array) -> Array:
    """A removed row has no gradient: through √p it would get a part that depends on its batch."""
    return jnp.where(weights == 0, 0, weights)

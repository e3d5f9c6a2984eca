"""Small linear algebra at full precision, with finite gradients at zero."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from rjax.numerics.control import nan_unless

_NARROWEST_TILE, _MOST_TILES = 256, 4


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def matmul(a: Array | np.ndarray, b: Array | np.ndarray) -> Array:
    """The one matrix product of the library. Accelerators default to fewer bits than it needs."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def host_matmul(a: Any, b: Any) -> Any:
    """`matmul`, but two NumPy arrays stay on the host and keep their float64."""
    return a @ b if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else matmul(a, b)


def careful_matmul(a: Array, b: Array) -> Array:
    """A product that survives cancellation: the leading 8 bits of each side multiply exactly."""

    def leading(matrix: Array) -> Array:
        step = unit_of(jnp.abs(matrix).max()) / 128
        return jnp.round(matrix / step) * step

    top_a, top_b = leading(a), leading(b)
    return matmul(top_a, top_b) + (matmul(top_a, b - top_b) + matmul(a - top_a, b))


def tiles(size: int) -> list[tuple[int, int]]:
    """The bounds of a few equal stretches, by which a product skips a mirrored or empty half."""
    count = min(max(size // _NARROWEST_TILE, 1), _MOST_TILES)
    return [(size * i // count, size * (i + 1) // count) for i in range(count)]


def times_upper(rows: Array, upper: Array) -> Array:
    """`rows @ upper`, for an upper triangle."""
    return jnp.hstack([matmul(rows[:, :b], upper[:b, a:b]) for a, b in tiles(len(upper))])


def column_dots(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=0)


def symmetrize(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def add_diagonal(matrix: Array, diagonal: Array | float) -> Array:
    return matrix + jnp.eye(len(matrix), dtype=matrix.dtype) * diagonal


def nonzero(value: Array) -> Array:
    """`value`, with 1 in place of 0: a safe denominator."""
    return jnp.where(value == 0, 1, value)


def safe_sqrt(value: Array) -> Array:
    """The square root, with value and gradient 0 at or below 0. NaN stays NaN."""
    empty = value <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, value)))


def safe_norm(array: Array) -> Array:
    """The Frobenius norm, with a gradient of 0 at 0."""
    return safe_sqrt(jnp.sum(array**2))


def safe_log(value: Array) -> Array:
    """−inf at 0, with a gradient of 0 there."""
    return jnp.where(value == 0, -jnp.inf, jnp.log(nonzero(value)))


def safe_reciprocal(value: Array) -> Array:
    return jnp.where(value == 0, 0, 1 / nonzero(value))


def unit_of(value: Array) -> Array:
    """The power of two at or below `value`, or 1 for 0: an exact divisor, with no gradient."""
    value = nonzero(lax.stop_gradient(value))
    info = jnp.finfo(value.dtype)
    bits = lax.bitcast_convert_type(value, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, value.dtype)


def zero_unless_finite(matrix: Array) -> Array:
    """Keep NaN away from iterative factorisations, which need not terminate on it."""
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


def singular_values(matrix: Array) -> Array:
    """In falling order, for each matrix of a batch. NaN for one that is not finite."""
    values = jnp.linalg.svd(zero_unless_finite(matrix), compute_uv=False)
    return nan_unless(jnp.isfinite(matrix).all((-2, -1))[..., None], values)


def angle_of(cosine: Array) -> Array:
    """The arc cosine, with a finite gradient at 1, and 0 for what rounding has put beyond it."""
    return lax.atan2(safe_sqrt(1 - cosine**2), cosine)

"""Small linear algebra at full precision, with finite gradients at zero."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.typing import DTypeLike

_DIRECT_INVERSE_SIZE = 1024


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def matmul(a: Array, b: Array) -> Array:
    """The one matrix product of the library. Accelerators default to fewer bits than it needs."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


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


def cholesky(matrix: Array) -> Array:
    # The transpose of a symmetric matrix is already in LAPACK's column-major order.
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False)


def cholesky_solve(factor: Array, right: Array) -> Array:
    return cho_solve((factor, True), right)


def divide_right(matrix: Array, positive: Array) -> Array:
    """`matrix` L⁻ᵀ, where `positive` = L Lᵀ."""
    return lax.linalg.triangular_solve(cholesky(positive), matrix, lower=True, transpose_a=True)


def invert_lower(factor: Array) -> Array:
    """The inverse of a lower triangle, by halves: a plain solve spends most work on zeros."""
    size = len(factor)
    if size <= _DIRECT_INVERSE_SIZE:
        return solve_triangular(factor, jnp.eye(size, dtype=factor.dtype), lower=True)
    half = size // 2
    top, bottom = factor[:half, :half], factor[half:, half:]
    corner = lax.linalg.triangular_solve(top, factor[half:, :half], left_side=False, lower=True)
    corner = -solve_triangular(bottom, corner, lower=True)
    return jnp.block(
        [[invert_lower(top), jnp.zeros_like(corner.T)], [corner, invert_lower(bottom)]]
    )

"""Cholesky, triangular solves, QR and `eigh`, in forms that are safe under `vmap` on a CPU.

jaxlib spreads a batched LAPACK call over XLA's thread pool and blocks until it is done. In 0.10,
as many such calls at once as there are threads wait on each other forever, and on hosts with many
cores the calls can overrun OpenBLAS. So on a CPU these loop over the batch, one matrix at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from rjax.numerics.linalg import add_diagonal, matmul, symmetrize, tiles, zero_unless_finite


def _unbatched(routine: Callable[..., Any], *matrices: Array, **options: Any) -> Any:
    call = functools.partial(routine, **options)
    return (sequential_vmap(call) if jax.default_backend() == "cpu" else call)(*matrices)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues and their vectors. Carries no gradient."""
    values, vectors = _unbatched(jnp.linalg.eigh, zero_unless_finite(lax.stop_gradient(matrix)))
    return values, vectors


def orthonormalize(columns: Array) -> Array:
    """The Q of a QR factorisation. Carries no gradient."""
    return _unbatched(jnp.linalg.qr, lax.stop_gradient(columns))[0]


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    # The transpose of a symmetric matrix is already in LAPACK's column-major order.
    return _unbatched(lax.linalg.cholesky, matrix.T, symmetrize_input=False)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(*primals)
    change = solve_lower(factor, solve_lower(factor, symmetrize(*tangents)).T)
    return factor, matmul(factor, add_diagonal(jnp.tril(change, -1), jnp.diag(change) / 2))


@jax.jit(static_argnames="transposed")
def solve_lower(factor: Array, right: Array, *, transposed: bool = False) -> Array:
    """L⁻¹ `right`, or L⁻ᵀ `right`, for a lower triangle L."""

    def solver(transpose: bool) -> Callable[[Any, Array], Array]:
        options = {"left_side": True, "lower": True, "transpose_a": transpose}
        return lambda _, b: _unbatched(lax.linalg.triangular_solve, factor, b, **options)

    def multiply(columns: Array) -> Array:
        return matmul(factor.T if transposed else factor, columns)

    return lax.custom_linear_solve(multiply, right, solver(transposed), solver(not transposed))


def cholesky_solve(factor: Array, right: Array) -> Array:
    return solve_lower(factor, solve_lower(factor, right), transposed=True)


def divide_right(matrix: Array, positive: Array) -> Array:
    """`matrix` L⁻ᵀ, where `positive` = L Lᵀ."""
    return solve_lower(cholesky(positive), matrix.T).T


def invert_lower(factor: Array) -> Array:
    panels = _inverse_panels(factor)
    return jnp.hstack([jnp.pad(panel, ((len(factor) - len(panel), 0), (0, 0))) for panel in panels])


def inverse_diagonal(factor: Array) -> Array:
    """The diagonal of (L Lᵀ)⁻¹."""
    return jnp.concatenate([jnp.sum(panel**2, 0) for panel in _inverse_panels(factor)])


def _inverse_panels(factor: Array) -> list[Array]:
    """The columns of L⁻¹ in tiles, from the diagonal down: one solve spends most work on zeros."""
    return [
        solve_lower(
            factor[start:, start:], jnp.eye(len(factor) - start, end - start, dtype=factor.dtype)
        )
        for start, end in tiles(len(factor))
    ]

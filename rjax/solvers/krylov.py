"""The top modes of two Gram views, by restarted block Krylov iteration.

With K₁ the outer view and K₂ the inner one, σ² are the eigenvalues of P₁P₂. Those crowd against 1,
so we iterate T = K₁ S⁻¹ K₂, S = I + K₁ + K₂, instead: it has the same eigenvectors, and
eigenvalues μ = σ²/(1 − σ²). T is self-adjoint in the inner product of P₂.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.linalg import column_dots, matmul
from rjax.solvers.gram_view import GramView
from rjax.solvers.modes import TIE_SHARE

EXTRA_MODES = 8
CONVERGED_BELOW = 0.1
_DEPTH = 5
_DENSE_ROWS = 256
_MOST_RESTARTS = 40
_PATIENCE = 3


class Pair(NamedTuple):
    """The operator T of two views; `factor` is the Cholesky factor of S."""

    outer: GramView
    inner: GramView
    factor: Array

    @property
    def noise(self) -> Array:
        return jnp.maximum(self.outer.noise, self.inner.noise)

    @property
    def floor_squared(self) -> Array:
        return 4 * self.noise

    def through_outer(self, columns: Array) -> Array:
        """K₁ S⁻¹ columns."""
        return matmul(self.outer.scaled_gram, linalg.cholesky_solve(self.factor, columns))

    def apply(self, columns: Array) -> Array:
        return self.through_outer(matmul(self.inner.scaled_gram, columns))


class Ritz(NamedTuple):
    """Approximate eigenpairs of T, their images under T, and the worst residual over its gap."""

    values: Array
    vectors: Array
    images: Array
    error: Array


def pair_of(outer: GramView, inner: GramView) -> Pair:
    joint = linalg.add_diagonal(outer.scaled_gram + inner.scaled_gram, 1.0)
    return Pair(outer, inner, linalg.cholesky(joint))


def top_modes(pair: Pair, count: int) -> Ritz:
    """`count` modes and up to `EXTRA_MODES` more, orthonormal under P₂. Not differentiable."""
    rows, dtype = len(pair.factor), pair.factor.dtype
    block = count + EXTRA_MODES
    if rows <= max(_DENSE_ROWS, block * _DEPTH):
        everything = jnp.eye(rows, dtype=dtype)
        return _extract(pair, everything, pair.apply(everything), count)

    target = 1e-3 if dtype == jnp.float32 else 1e-10

    def unfinished(state: tuple[Array, Ritz, Array, Array]) -> Array:
        _, best, stalls, restarts = state
        stalled = stalls >= jnp.where(best.error < CONVERGED_BELOW, 1, _PATIENCE)
        return (best.error > target) & ~stalled & (restarts < _MOST_RESTARTS)

    def restart(state: tuple[Array, Ritz, Array, Array]) -> tuple[Array, Ritz, Array, Array]:
        start, best, stalls, restarts = state
        ritz = _extract(pair, *_krylov_basis(pair, start), count)
        stalls = jnp.where(ritz.error < 0.8 * best.error, 0, stalls + 1)
        # Near ties a restart can be worse than the one before it.
        best = jax.tree.map(lambda a, b: jnp.where(ritz.error > best.error, b, a), ritz, best)
        return ritz.images, best, stalls, restarts + 1

    start = pair.apply(jax.random.normal(jax.random.key(0), (rows, block), dtype))
    nothing = Ritz(jnp.zeros(block, dtype), start, start, jnp.asarray(jnp.inf, dtype))
    zero = jnp.zeros((), jnp.int32)
    return lax.while_loop(unfinished, restart, (start, nothing, zero, zero))[1]


def _krylov_basis(pair: Pair, start: Array) -> tuple[Array, Array]:
    """An orthonormal basis V of the Krylov space of `start`, and T V."""
    rows, block = start.shape

    def extend(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, images, new = state

        def orthogonalize(_: Array, columns: Array) -> Array:
            return jnp.linalg.qr(columns - matmul(basis, matmul(basis.T, columns)))[0]

        new = lax.fori_loop(0, 2, orthogonalize, new)
        image = pair.apply(new)
        basis = lax.dynamic_update_slice_in_dim(basis, new, step * block, 1)
        return basis, lax.dynamic_update_slice_in_dim(images, image, step * block, 1), image

    empty = jnp.zeros((rows, block * _DEPTH), start.dtype)
    return lax.fori_loop(0, _DEPTH, extend, (empty, empty, start))[:2]


def _extract(pair: Pair, basis: Array, images: Array, count: int) -> Ritz:
    """Rayleigh-Ritz: solve (Vᵀ P₂ T V) y = μ (Vᵀ P₂ V) y."""
    eps = linalg.epsilon(basis.dtype)
    projected = pair.inner.project(basis)
    mass, axes = _eigh(matmul(projected.T, basis))
    seen = mass > jnp.clip(pair.inner.noise, 100 * eps, 1e-4)
    frame = jnp.where(seen, axes * lax.rsqrt(mass), 0)
    values, rotation = _eigh(matmul(matmul(projected, frame).T, matmul(images, frame)))

    keep = count + EXTRA_MODES
    values, mix = jnp.maximum(values[::-1][:keep], 0), matmul(frame, rotation[:, ::-1][:, :keep])
    vectors, images = matmul(basis, mix), matmul(images, mix)

    wanted = values[:count]
    misfit = images[:, :count] - vectors[:, :count] * wanted
    residuals = linalg.safe_sqrt(column_dots(misfit, pair.inner.project(misfit)))
    distance = jnp.abs(values[:, None] - wanted)
    untied = distance > TIE_SHARE * wanted + pair.floor_squared * (1 + wanted)
    gaps = jnp.minimum(jnp.min(jnp.where(untied, distance, jnp.inf), 0), wanted)
    above_floor = wanted > pair.floor_squared * (1 + wanted)
    error = jnp.max(jnp.where(above_floor, residuals / gaps, 0))
    return Ritz(values, vectors, images, jnp.where(jnp.isfinite(misfit).all(), error, jnp.nan))


def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(linalg.zero_unless_finite(matrix))
    return values, vectors

"""The top modes of two Gram views, by restarted block Krylov iteration.

With K₁ the outer view and K₂ the inner one, σ² are the eigenvalues of P₁P₂. Those crowd against 1,
so we iterate T = K₁ S⁻¹ K₂, S = I + K₁ + K₂, instead: it has the same eigenvectors, and
eigenvalues μ = σ²/(1 − σ²). T is self-adjoint in the inner product of P₂.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array

from rjax.numerics import backend, factorize, linalg
from rjax.numerics.backend import fori_loop, while_loop, xp
from rjax.numerics.linalg import column_dots, matmul
from rjax.numerics.random import scrambled
from rjax.solvers.interface import TIE_SHARE

if TYPE_CHECKING:
    from rjax.solvers.dual import DualView

_EXTRA_MODES = 8
CONVERGED_BELOW = 0.1
_DEPTH = 6
_SHALLOW, _UNTHREADED_BASIS = 4, 64  # OpenBLAS uses threads for a larger `eigh`
_DENSE_ROWS = 256
_MOST_RESTARTS = 40
_PATIENCE = 3
_STRONG = 10.0  # in μ, so σ = 0.95
_LONGEST = 16  # a mode has σ²‖c‖² ≤ 1


class Pair(NamedTuple):
    """The operator T of two views; `inverse` is that of the Cholesky factor of S."""

    outer: "DualView"
    inner: "DualView"
    inverse: Array

    @property
    def noise(self) -> Array:
        return xp.maximum(self.outer.noise, self.inner.noise)

    @property
    def floor_squared(self) -> Array:
        return 4 * self.noise

    def above_floor(self, values: Array) -> Array:
        return values > self.floor_squared * (1 + values)

    def through_outer(self, columns: Array) -> Array:
        """K₁ S⁻¹ columns."""
        return self.outer.apply(factorize.apply_inverse(self.inverse, columns))

    def apply(self, columns: Array) -> Array:
        return self.through_outer(self.inner.apply(columns))


class Ritz(NamedTuple):
    """Approximate eigenpairs of T, their images under T, and the worst residual over its gap."""

    values: Array
    vectors: Array
    images: Array
    error: Array


def pair_of(outer: "DualView", inner: "DualView") -> Pair:
    joint = outer.scaled_gram()
    joint += inner.scaled_gram()
    return Pair(outer, inner, factorize.inverse_factor(joint))


def top_modes(pair: Pair, count: int) -> Ritz:
    """`count` modes and up to `_EXTRA_MODES` more: orthonormal under P₂, or 0 below the floor."""
    rows, dtype = len(pair.inverse), pair.inverse.dtype
    block = count + _EXTRA_MODES
    if rows <= max(_DENSE_ROWS, block * _DEPTH):
        everything = xp.eye(rows, dtype=dtype)
        return _extract(pair, everything, pair.apply(everything), count)

    target = 1e-3 if dtype == np.float32 else 1e-10

    def unfinished(state: tuple[Array, Ritz, Array, Array]) -> Array:
        _, best, stalls, restarts = state
        stalled = stalls >= xp.where(best.error < CONVERGED_BELOW, 1, _PATIENCE)
        return (best.error > target) & ~stalled & (restarts < _MOST_RESTARTS)

    def restart(state: tuple[Array, Ritz, Array, Array]) -> tuple[Array, Ritz, Array, Array]:
        start, best, stalls, restarts = state
        ritz = _extract(pair, *_krylov_basis(pair, start), count)
        stalls = xp.where(ritz.error < 0.8 * best.error, 0, stalls + 1)
        # Near ties a restart can be worse than the one before it.
        best = jax.tree.map(lambda a, b: xp.where(ritz.error > best.error, b, a), ritz, best)
        return ritz.images, best, stalls, restarts + 1

    start = pair.apply(scrambled(xp.arange(rows), block, dtype))
    nothing = Ritz(xp.zeros(block, dtype), start, start, xp.asarray(np.inf, dtype))
    zero = xp.zeros((), np.int32)
    return while_loop(unfinished, restart, (start, nothing, zero, zero))[1]


def _krylov_basis(pair: Pair, start: Array) -> tuple[Array, Array]:
    """An orthonormal basis V of the Krylov space of `start`, and T V."""
    rows, block = start.shape
    is_small = rows <= factorize.FEW_ROWS and block * _SHALLOW <= _UNTHREADED_BASIS
    depth = min(_DEPTH, _UNTHREADED_BASIS // block) if is_small else _DEPTH

    def extend(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, images, new = state

        def orthogonalize(_: Array, columns: Array) -> Array:
            return factorize.orthonormalize(linalg.without(basis, columns))

        new = fori_loop(2, orthogonalize, new)
        image = pair.apply(new)
        pairs = (basis, new), (images, image)
        return *(backend.with_block(*each, step * block, 1) for each in pairs), image  # pyright: ignore[reportReturnType]

    empty = backend.with_room(start[:, :0], block * depth, (1,))
    return fori_loop(depth, extend, (empty, empty, start))[:2]


def _extract(pair: Pair, basis: Array, images: Array, count: int) -> Ritz:
    """Rayleigh-Ritz on the basis V: by T for the strong modes, and by P₁P₂ for the weak.

    T rounds at ε times its largest eigenvalue, which blurs the weak modes; P₁P₂ blurs the strong.
    """
    eps = linalg.epsilon(basis.dtype)
    inner = pair.inner.project(basis)
    outer = pair.outer.project(inner)
    mass, axes = _falling_eigh(matmul(inner.T, basis))
    # Float64 has the digits to stay well clear of a null direction's rounding.
    faint = xp.clip(pair.inner.noise * (0.1 if basis.dtype == np.float32 else 4), 100 * eps, 1e-4)
    seen = mass > faint
    frame = xp.where(seen, axes * linalg.rsqrt(mass), 0)

    by_t, rotation = _falling_eigh(matmul(matmul(inner, frame).T, matmul(images, frame)))
    frame, strong = matmul(frame, rotation), by_t > _STRONG
    weak_block = matmul(matmul(inner, frame).T, matmul(outer, frame))
    # The strong modes stay first and in order, as eigenvalues above any σ².
    places = xp.diag(xp.where(strong, xp.linspace(3, 2, len(mass), dtype=mass.dtype), 0))
    squares, rotation = _falling_eigh(xp.where(strong[:, None] | strong, places, weak_block))
    by_squares = xp.maximum(squares, 0) / xp.maximum(1 - squares, eps)
    values = linalg.running_min(xp.where(strong, by_t, by_squares))

    keep = count + _EXTRA_MODES
    mix = matmul(frame, rotation[:, :keep])
    vectors, images = matmul(basis, mix), matmul(images, mix)
    values, strong = values[:keep], strong[:keep]
    squares, live = values / (1 + values), pair.above_floor(values)
    weak_misfit = matmul(outer, mix) - vectors * squares
    misfit = xp.where(strong, images - vectors * values, weak_misfit)
    # What lies in directions too faint to be seen is mended below, and is no residual.
    residuals = linalg.safe_sqrt(column_dots(misfit, pair.inner.project(misfit) - faint * misfit))

    # Each residual is held against a gap in the spectrum of its own operator.
    distance = xp.abs(values[:, None] - values)
    untied = distance > TIE_SHARE * values + pair.floor_squared * (1 + values)
    distance = xp.where(strong, distance, distance / (1 + values) / (1 + values[:, None]))
    gaps = xp.min(xp.where(untied, distance, np.inf), 0)
    rounding = xp.where(strong, 0, 8 * eps + pair.noise / 50)  # no iteration removes this much
    errors = xp.maximum(residuals - rounding, 0) / xp.minimum(
        gaps, xp.where(strong, values, squares)
    )
    # Rounding can lift a direction that is nearly null into a flat spectrum, with no residual.
    length = squares * column_dots(vectors, vectors)
    error = xp.max(xp.where(live, xp.where(length > _LONGEST, length, errors), 0)[:count])

    # Rayleigh-Ritz cannot see the part of a vector that P₂ removes, but derivatives depend on it.
    vectors, step = xp.where(live, vectors, 0), xp.where(live, weak_misfit / squares, 0)
    vectors = vectors + step - matmul(vectors, matmul(matmul(inner, mix).T, step))
    return Ritz(values, vectors, images, xp.where(xp.isfinite(residuals).all(), error, np.nan))


def _falling_eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = factorize.eigh(-matrix)
    return -values, vectors

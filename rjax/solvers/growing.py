"""The exact solver for many rows, which only multiplies by each Gram matrix.

1. Each view starts with functions that are orthonormal in its kernel's space, from a random sketch.
2. A pair is solved on those, as the primal solver would. A mode has the scores u and h.
3. If that were exact, h − σu would lie in the outer basis, and u − σh in the inner one. What is
   left of each joins its basis, at the price of one product. Then go back to 2.

Where that does not converge, and for derivatives, the dual solver factorises the matrices.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from rjax.numerics import backend, factorize, linalg
from rjax.numerics.backend import CustomJVP, compiled, nan_unless, stop_gradient, while_loop, xp
from rjax.numerics.large_matrices import LargeMatrix, has_room_for
from rjax.numerics.linalg import column_dots, matmul, without
from rjax.numerics.pytree import pytree
from rjax.numerics.random import scrambled
from rjax.solvers.dimension import PROBES, estimated_dimension
from rjax.solvers.dual import DualView, Gram
from rjax.solvers.interface import TIE_SHARE, Modes, Penalty, Scaled, diagnose, pad_modes
from rjax.solvers.krylov import CONVERGED_BELOW

_EXTRA_MODES = 8
_FEWEST_ROUNDS, _MOST_ROUNDS = 8, 32
_ROWS_FOR_A_ROUND = 256  # rounds cost N² and factors N³, so more rows are worth more rounds
_COARSE = 8e-6  # with more noise over √N, products leave σ over 1e-5 off, and factors do not
_MATRICES_TO_FACTORISE = 14  # for two pairs at once
_EXACT_ENOUGH = {4: 4e-3, 8: 1e-6}  # a residual, as a share of σ; one more round follows it
_ROUNDING = 4  # in units of ε/√N
_INDEFINITE = 1e-2  # a negative eigenvalue of this share of the largest is no rounding


class Basis(NamedTuple):
    """Functions with `coefficients`ᵀ `values` = I, or 0 in unused columns; and valuesᵀ values."""

    coefficients: Array
    values: Array
    covariance: Array


@pytree
class Products:
    """The statistics of one view, where the centred matrix of `Gram` is never formed.

    Attributes:
        gram: G, as the kernel gives it.
        scales: √p, in the unit of `Gram.matrix`.
        removed: Orthonormal columns for √p and the covariates.
        start: The first basis, which serves every ridge.
        is_definite: Whether no negative eigenvalue has shown.
    """

    gram: LargeMatrix
    scales: Array
    removed: Array
    trace: Array
    size: Array
    weights: Array
    means: Array
    varies: Array
    covariates: Array | None
    reference: Array | None
    start: Basis
    is_definite: Array

    @staticmethod
    def of(
        gram: LargeMatrix,
        diagonal: Array,
        weights: Array,
        varies: Array,
        covariates: Array | None,
        reference: Array | None,
        count: int,
    ) -> "Products":
        """As `Gram.of`. The first basis has `count` functions."""
        root = linalg.safe_sqrt(weights)[:, None]
        removed = root if covariates is None else xp.hstack([root, root * covariates])
        noise = scrambled(xp.arange(len(root)), count, root.dtype)
        sketch = without(removed, xp.where(root > 0, noise, 0))
        product = gram.times(xp.hstack([weights[:, None], root * sketch]))
        trace, size = Gram.sizes(diagonal, product[:, 0], weights, varies)
        scales = xp.where(varies, root / linalg.unit_of(trace), 0)
        sketch, values = stop_gradient((sketch, without(removed, scales * product[:, 1:])))
        spectrum, vectors = factorize.eigh(matmul(sketch.T, values))
        mix = _orthonormal(spectrum, vectors)
        values = matmul(values, mix)
        start = Basis(matmul(sketch, mix), values, linalg.cross_product(values))
        is_definite = spectrum[0] >= -_INDEFINITE * spectrum[-1]
        given = product[:, 0], xp.asarray(varies), covariates, reference
        return Products(gram, scales, removed, trace, size, weights, *given, start, is_definite)

    def times(self, columns: Array) -> Array:
        """Return `Gram.matrix` times columns that have no part along `removed`."""
        product = self.gram.times(linalg.safe_sqrt(self.weights)[:, None] * columns)
        return without(self.removed, self.scales * product)

    def whiten(self, ridge: Penalty) -> "GrowingView":
        return GrowingView(self, ridge, *Gram.gain(ridge, self.trace, self.size))


@pytree
class GrowingView:
    """A whitened view, with the fields of a `DualView` but no factor."""

    products: Products
    penalty: Penalty
    gain: Array
    ridge: Scaled
    noise: Array

    rank = None

    @property
    def missed_share(self) -> Array:
        return xp.zeros_like(self.noise)

    def factorised(self) -> DualView:
        sums = self.products
        given = sums.weights, sums.varies, sums.covariates, sums.reference
        return Gram.of(xp.asarray(sums.gram.whole()), *given).whiten(self.penalty)

    def effective_dimension(self) -> Array:
        """tr P, to about 1%."""
        return _effective_dimension(self)

    def offsets(self, coefficients: Array) -> Array:
        return xp.zeros_like(coefficients[0])

    def reference_covariances(self, modes: Modes) -> Array:
        weights, reference = self.products.weights, self.products.reference
        assert reference is not None
        return matmul(
            linalg.safe_sqrt(weights) * (reference - matmul(weights, reference)), modes.covectors
        )

    @compiled(2)  # so that two pairs of one shape are traced once
    def modes(self, inner: "GrowingView", count: int) -> Modes:
        """The top `count` modes. Those at or below the floor are zeros."""
        return _modes(count, self, inner)


def _by_factors(count: int, outer: GrowingView, inner: GrowingView) -> Modes:
    return outer.factorised().modes(inner.factorised(), count)


@functools.partial(CustomJVP, nondiff_argnums=(0,))
def _modes(count: int, outer: GrowingView, inner: GrowingView) -> Modes:
    weights, by_factors = outer.products.weights, functools.partial(_by_factors, count)
    if not has_room_for(len(weights), _MATRICES_TO_FACTORISE * len(weights) * weights.nbytes):
        return _grown(outer, inner, count, _MOST_ROUNDS)
    if 2 * count > min(view.products.start.values.shape[1] for view in (outer, inner)):
        return by_factors(outer, inner)
    rounds = int(np.clip(len(weights) // _ROWS_FOR_A_ROUND, _FEWEST_ROUNDS, _MOST_ROUNDS))
    is_fine = xp.maximum(outer.noise, inner.noise) < _COARSE * len(weights) ** 0.5
    found = _grown(outer, inner, count, rounds, is_fine)
    return backend.run_if(~found.diagnostics.converged, by_factors, outer, inner, otherwise=found)


@_modes.defjvp
def _modes_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[Modes, Modes]:
    return jax.jvp(functools.partial(_by_factors, count), primals, tangents)


class _Ritz(NamedTuple):
    """Modes within two bases: their strengths, and for each view how they mix its functions."""

    sigma: Array
    mixes: tuple[Array, Array]


class _Round(NamedTuple):
    """`error` is the worst residual of the round before, over what is allowed."""

    bases: tuple[Basis, Basis]
    cross: Array
    ritz: _Ritz
    error: Array
    number: Array


def _grown(
    outer: GrowingView,
    inner: GrowingView,
    count: int,
    rounds: int,
    is_worth_it: Array | bool = True,
) -> Modes:
    views, block, dtype = (outer, inner), count + _EXTRA_MODES, outer.gain.dtype
    sizes = [view.products.start.values.shape[1] for view in views]
    floor = 2 * xp.sqrt(xp.maximum(outer.noise, inner.noise))

    def solved(bases: tuple[Basis, ...], cross: Array) -> _Ritz:
        left, right = (
            factorize.inverse_factor(basis.covariance * view.gain) * xp.sqrt(view.gain)
            for basis, view in zip(bases, views, strict=True)
        )
        whitened = matmul(matmul(left, cross), right.T)
        vectors = pad_modes(
            factorize.top_eigenpairs(linalg.cross_product(whitened.T), block)[1], block
        )
        others = matmul(whitened.T, vectors)
        sigma = xp.sqrt(column_dots(others, others))
        others = others * linalg.safe_reciprocal(xp.maximum(sigma, floor / 16))
        return _Ritz(linalg.running_min(sigma), (matmul(left.T, vectors), matmul(right.T, others)))

    def grow(state: _Round) -> _Round:
        sigma, places = state.ritz.sigma, [size + state.number * block for size in sizes]
        u, h = (
            matmul(basis.values, mix)
            for basis, mix in zip(state.bases, state.ritz.mixes, strict=True)
        )
        first, second = (
            _extended(*each)
            for each in zip(views, state.bases, (h - sigma * u, u - sigma * h), places, strict=True)
        )
        cross = backend.with_block(
            state.cross, matmul(state.bases[0].values.T, second.new), places[1], 1
        )
        cross = backend.with_block(cross, matmul(first.new.T, second.basis.values), places[0], 0)
        error = _error(sigma, xp.sqrt(first.squares + second.squares), floor)[:count].max()
        bases = first.basis, second.basis
        return _Round(bases, cross, solved(bases, cross), error, state.number + 1)

    def with_room(array: Array, *axes: int) -> Array:
        return backend.with_room(array, rounds * block, axes)

    starts = [view.products.start for view in views]
    cross = matmul(starts[0].values.T, starts[1].values)
    sigma, mixes = solved(tuple(starts), cross)
    first, second = (
        Basis(with_room(a, 1), with_room(f, 1), with_room(c, 0, 1)) for a, f, c in starts
    )
    ritz = _Ritz(sigma, (with_room(mixes[0], 0), with_room(mixes[1], 0)))
    state = _Round(
        (first, second),
        with_room(cross, 0, 1),
        ritz,
        xp.asarray(np.inf, dtype),
        xp.zeros((), np.int32),
    )

    def unfinished(state: _Round) -> Array:
        return (state.error >= CONVERGED_BELOW) & (state.number < rounds) & is_worth_it

    state = while_loop(unfinished, grow, state)

    sigma = xp.where(state.ritz.sigma > floor, xp.minimum(state.ritz.sigma, 1), 0)
    mixes = [xp.where(sigma > 0, mix, 0)[:, :count] for mix in state.ritz.mixes]
    (outer_weights, u), (inner_weights, h) = (
        (view.products.scales * matmul(basis.coefficients, mix), matmul(basis.values, mix))
        for view, basis, mix in zip(views, state.bases, mixes, strict=True)
    )
    diagnostics = diagnose(
        sigma[:count],
        sigma[count],
        floor=floor,
        blur=xp.asarray(32 * linalg.epsilon(dtype), dtype),
        residual=state.error,
        converged=(state.error < CONVERGED_BELOW)
        & outer.products.is_definite
        & inner.products.is_definite,
    )
    sigma = nan_unless(xp.isfinite(state.cross).all(), sigma[:count])
    return Modes(
        sigma, outer_weights, inner_weights, h, u * linalg.safe_reciprocal(sigma), diagnostics
    )


class _Extension(NamedTuple):
    """A basis, the values of its `new` functions, and the squared norms of the residuals."""

    basis: Basis
    new: Array
    squares: Array


def _extended(view: GrowingView, basis: Basis, residuals: Array, place: Array) -> _Extension:
    def outside(coefficients: Array) -> Array:
        return coefficients - matmul(basis.coefficients, matmul(basis.values.T, coefficients))

    # Orthonormal columns round alike in the product, so one floor tells functions from rounding.
    sums, residuals = view.products, outside(residuals)
    block = without(sums.removed, outside(factorize.orthonormalize(residuals)))
    values = sums.times(block)
    spectrum, vectors = factorize.eigh(matmul(block.T, values))
    rounding = _ROUNDING * linalg.epsilon(block.dtype) * sums.size / view.ridge.unit
    spectrum = xp.where(spectrum > rounding * len(block) ** -0.5, spectrum, 0)
    squares = matmul(spectrum, matmul(vectors.T, matmul(block.T, residuals)) ** 2)
    mix = _orthonormal(spectrum, vectors)
    coefficients, new = matmul(block, mix), matmul(values, mix)
    grown = backend.with_block(basis.values, new, place, 1)
    overlaps = matmul(new.T, grown)
    covariance = backend.with_block(
        basis.covariance, overlaps[:, : len(basis.covariance)].T, place, 1
    )
    covariance = backend.with_block(covariance, overlaps, place, 0)
    extended = Basis(
        backend.with_block(basis.coefficients, coefficients, place, 1), grown, covariance
    )
    return _Extension(extended, new, squares * view.gain)


def _error(sigma: Array, residuals: Array, floor: Array) -> Array:
    """Hold each residual against its gap, and against a share of σ that keeps R exact."""
    squares = sigma**2
    distance = xp.abs(squares[:, None] - squares)
    untied = distance > (TIE_SHARE * squares + floor**2) * (1 - squares[:, None])
    gaps = xp.min(xp.where(untied, xp.abs(sigma[:, None] - sigma), np.inf), 0)
    allowed = _EXACT_ENOUGH[sigma.dtype.itemsize] / CONVERGED_BELOW * sigma
    may_count = (sigma > floor / 2) | (sigma + residuals > floor)
    return xp.where(may_count, residuals / xp.minimum(gaps, allowed), 0)


def _orthonormal(spectrum: Array, vectors: Array) -> Array:
    """From the eigenpairs of some functions' inner products, the mix of all but the faintest."""
    kept = spectrum > linalg.epsilon(spectrum.dtype) ** 0.5 * xp.abs(spectrum).max()
    return xp.where(kept, vectors * linalg.rsqrt(xp.where(kept, spectrum, 1)), 0)


@CustomJVP
def _effective_dimension(view: GrowingView) -> Array:
    sums, rows = view.products, len(view.products.weights)
    noise = scrambled(xp.arange(rows, 2 * rows), PROBES, view.gain.dtype)
    signs = without(sums.removed, xp.where(sums.weights[:, None] > 0, xp.sign(noise), 0))
    features = sums.start.values * xp.sqrt(view.gain)
    found = estimated_dimension(lambda columns: sums.times(columns) * view.gain, features, signs)
    return nan_unless(sums.is_definite, found)


@_effective_dimension.defjvp
def _effective_dimension_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda view: view.factorised().effective_dimension(), primals, tangents)

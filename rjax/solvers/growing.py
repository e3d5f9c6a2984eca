"""The exact solver for many rows, which only multiplies by each Gram matrix.

With K the Gram matrix over the ridge, a mode has the scores u = K₁α and h = K₂β.

1. Each view starts with a basis of functions that are orthonormal in its kernel's space.
2. The pair is solved on those, as the primal solver would.
3. If that were exact, h = σ(u + α) and u = σ(h + β). What is left of each joins its basis, at the
   price of one product. Then go back to 2.

Of what was added, a basis keeps only what the last two solutions used (Knyazev, 2001).
"""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax import Array

from rjax.numerics import backend, factorize, linalg
from rjax.numerics.backend import while_loop, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import column_dots, matmul, without
from rjax.numerics.random import scrambled
from rjax.solvers.interface import TIE_SHARE, pad_modes
from rjax.solvers.krylov import CONVERGED_BELOW

if TYPE_CHECKING:
    from rjax.solvers.products import GrowingView

FIRST_FUNCTIONS = 80  # one size for all views, so that XLA compiles each step once
_EXTRA_MODES = 8
_EXACT_ENOUGH = {4: 1e-2, 8: 1e-6}  # a residual, as a share of σ; one more round follows it
_ROUNDING = 4  # of a product, in units of ε/√N
_ROUNDING_SHOWS = 1e-5  # at this estimate, σ is about 1e-6 off

Two = tuple[Array, Array]  # for the outer view and the inner one
Views = tuple["GrowingView", "GrowingView"]


class Basis(NamedTuple):
    """Functions with `coefficients`ᵀ `values` = I, or 0 in unused columns; and valuesᵀ values."""

    coefficients: Array
    values: Array
    covariance: Array


class Span(NamedTuple):
    """The bases of a pair, the `cross` product of their values, and the last modes in them."""

    bases: tuple[Basis, Basis]
    cross: Array
    mixes: Two


class Solution(NamedTuple):
    """k + 1 strengths; u and h, and α and β, for k modes; and what the solver's test measured."""

    sigma: Array
    scores: Two
    coefficients: Two
    error: Array


class _Round(NamedTuple):
    """`mixes` are the modes in the `span`, which has those of the round before, as `error` does."""

    span: Span
    sigma: Array
    mixes: Two
    error: Array
    improves: Array
    number: Array


def noise_of(views: Views) -> Array:
    return xp.maximum(views[0].noise, views[1].noise)


def floor_of(views: Views) -> Array:
    return 2 * xp.sqrt(noise_of(views))


def outside(coefficients: Array, values: Array, columns: Array) -> Array:
    """The `columns` of some functions, less their part in a basis."""
    return columns - matmul(coefficients, matmul(values.T, columns))


def grown_span(views: Views, count: int, rounds: Array | int) -> Span:
    """A span that holds the top modes, for other ridges to start from."""
    last = _grow(views, count, rounds, CONVERGED_BELOW)
    return last.span._replace(mixes=last.mixes)


def top_modes(views: Views, count: int, rounds: Array | int, target: float) -> Solution:
    """Grow until the error is under `target`, or has converged and falls no more."""
    last = _grow(views, count, rounds, target)
    sigma = xp.where(last.sigma > floor_of(views), last.sigma, 0)
    mixes = [xp.where(sigma > 0, mix, 0)[:, :count] for mix in last.mixes]
    scores, coefficients = _functions(views, last.span.bases, (mixes[0], mixes[1]))
    top = sigma[:count]
    rounding = noise_of(views) * len(scores[0]) ** -0.5 * linalg.safe_reciprocal(top)
    is_rough = rounding.max() > _ROUNDING_SHOWS
    top = backend.run_if(is_rough, _less_rounding, views, top, scores, otherwise=top)
    sigma = linalg.running_min(xp.minimum(xp.append(top, sigma[count]), 1))
    sigma = nan_unless(xp.isfinite(last.span.cross).all(), sigma)
    return Solution(sigma, scores, coefficients, last.error)


def orthonormal_mix(spectrum: Array, vectors: Array, faintest: float) -> Array:
    """From the eigenpairs of some functions' inner products, the mix of those above a share."""
    kept = spectrum > faintest * xp.abs(spectrum).max()
    return xp.where(kept, vectors * linalg.rsqrt(xp.where(kept, spectrum, 1)), 0)


def _grow(views: Views, count: int, rounds: Array | int, target: float) -> _Round:
    block, floor = count + _EXTRA_MODES, floor_of(views)

    def unfinished(state: _Round) -> Array:
        may_gain = state.improves | (state.error >= CONVERGED_BELOW)
        return (state.error >= target) & may_gain & (state.number < rounds)

    def grow(state: _Round) -> _Round:
        (u, h), (alpha, beta) = _functions(views, state.span.bases, state.mixes)
        residuals = h - state.sigma * (u + alpha), u - state.sigma * (h + beta)
        # The modes that the first bases have no room for start at random.
        if block > FIRST_FUNCTIONS:
            noise = scrambled(xp.arange(2 * len(u), 3 * len(u)), block, u.dtype)
            noise = xp.where((state.number == 0) & (np.arange(block) >= FIRST_FUNCTIONS), noise, 0)
            residuals = residuals[0] + noise, residuals[1] + noise
        given = views, state.span.bases, residuals, state.mixes, state.span.mixes
        first, second = (_extension(*each) for each in zip(*given, strict=True))
        cross = _bordered(state.span.cross, first, second)
        bases = [
            Basis(each.coefficients, each.values, _bordered(basis.covariance, each, each))
            for basis, each in zip(state.span.bases, (first, second), strict=True)
        ]
        span = Span((bases[0], bases[1]), cross, (first.mix, second.mix))
        error = _error(state.sigma, xp.sqrt(first.squares + second.squares), floor)[:count].max()
        return _Round(span, *_solved(views, span), error, error < state.error, state.number + 1)

    span = views[0].span or _first_span(views, block)
    untested = xp.asarray(np.inf, floor.dtype), xp.ones((), bool), xp.zeros((), np.int32)
    return while_loop(unfinished, grow, _Round(span, *_solved(views, span), *untested))


def _first_span(views: Views, block: int) -> Span:
    def with_room(array: Array, *axes: int) -> Array:
        return backend.with_room(array, 3 * block, axes)

    starts = [view.products.start for view in views]
    bases = [Basis(with_room(a, 1), with_room(f, 1), with_room(c, 0, 1)) for a, f, c in starts]
    cross = with_room(matmul(starts[0].values.T, starts[1].values), 0, 1)
    mixes = [xp.zeros((size, block), cross.dtype) for size in cross.shape]
    return Span((bases[0], bases[1]), cross, (mixes[0], mixes[1]))


@backend.compiled()  # so that it is traced once
def _solved(views: Views, span: Span) -> tuple[Array, Two]:
    """The strengths within a span, and how the modes mix each view's functions."""
    block = span.mixes[0].shape[1]
    left, right = (
        factorize.cholesky(linalg.add_diagonal(basis.covariance, 1 / view.gain))
        for basis, view in zip(span.bases, views, strict=True)
    )
    whitened = factorize.solve_lower(left, factorize.solve_lower(right, span.cross.T).T)
    vectors = pad_modes(factorize.top_eigenpairs(linalg.cross_product(whitened.T), block)[1], block)
    others = matmul(whitened.T, vectors)
    sigma = xp.sqrt(column_dots(others, others))
    others = others * linalg.safe_reciprocal(xp.maximum(sigma, floor_of(views) / 16))
    unwhitened = functools.partial(factorize.solve_lower, transposed=True)
    return linalg.running_min(sigma), (unwhitened(left, vectors), unwhitened(right, others))


def _functions(views: Views, bases: tuple[Basis, Basis], mixes: Two) -> tuple[Two, Two]:
    """Return u and h, and α and β."""
    (u, alpha), (h, beta) = (
        (matmul(basis.values, mix), matmul(basis.coefficients, mix / view.gain))
        for view, basis, mix in zip(views, bases, mixes, strict=True)
    )
    return (u, h), (alpha, beta)


class _Extension(NamedTuple):
    """A view's next functions: those it started with, those that it `kept`, and the `new` ones.

    `mix` has the present modes in them, and `squares` the squared norms of their residuals.
    """

    coefficients: Array
    values: Array
    kept: Array | None
    new: Array
    mix: Array
    squares: Array


def _extension(
    view: "GrowingView", basis: Basis, residuals: Array, mix: Array, earlier: Array
) -> _Extension:
    sums, (rows, count) = view.products, residuals.shape
    eps, kept = linalg.epsilon(mix.dtype), None
    if len(mix) > FIRST_FUNCTIONS + 2 * count:
        used = xp.hstack([mix, earlier])[FIRST_FUNCTIONS:]
        left, sizes, _ = factorize.svd(used * linalg.rsqrt(linalg.nonzero(column_dots(used, used))))
        kept = xp.where(sizes > eps**0.6, left, 0)
    coefficients, values = _narrowed(basis.coefficients, kept), _narrowed(basis.values, kept)

    axes = factorize.orthonormalize(residuals)
    # With one pass, the basis would be about eight times less orthogonal after every round.
    block = backend.fori_loop(2, lambda _, columns: outside(coefficients, values, columns), axes)
    block = without(sums.removed, block)
    product = sums.times(block)
    spectrum, vectors = factorize.eigh(matmul(block.T, product))
    # A product rounds by the length of its column, which can be long though its function is faint.
    lengths = xp.maximum(column_dots(vectors, matmul(linalg.cross_product(block), vectors)), 1)
    rounding = _ROUNDING * eps * rows**-0.5 * sums.size / view.ridge.unit
    spectrum = xp.where(spectrum > rounding * lengths, spectrum, 0)
    squares = matmul(spectrum, matmul(vectors.T, matmul(axes.T, residuals)) ** 2) * view.gain
    added = orthonormal_mix(spectrum, vectors, eps**0.5)
    new, mix = matmul(product, added), xp.pad(_narrowed(mix.T, kept).T, ((0, count), (0, 0)))
    coefficients = xp.hstack([coefficients, matmul(block, added)])
    return _Extension(coefficients, xp.hstack([values, new]), kept, new, mix, squares)


def _narrowed(columns: Array, kept: Array | None) -> Array:
    if kept is None:
        return columns
    return xp.hstack([columns[:, : -len(kept)], matmul(columns[:, -len(kept) :], kept)])


def _bordered(products: Array, first: _Extension, second: _Extension) -> Array:
    """The products of two extensions' values, from those of their bases."""
    known = _narrowed(_narrowed(products.T, first.kept).T, second.kept)
    beside = matmul(first.values.T, second.new)
    below = beside.T if first is second else matmul(first.new.T, second.values)
    return xp.hstack([xp.vstack([known, below[:, : known.shape[1]]]), beside])


def _error(sigma: Array, residuals: Array, floor: Array) -> Array:
    """A residual r turns a mode by r/gap out of the block, and by r²/gaps within it."""
    squares = sigma**2
    distance = xp.abs(squares[:, None] - squares)
    untied = distance > (TIE_SHARE * squares + floor**2) * (1 - squares[:, None])
    gaps = xp.min(xp.where(untied, xp.abs(sigma[:, None] - sigma), np.inf), 0)
    turns = residuals / xp.maximum(sigma - sigma[-1], gaps) * xp.maximum(1, 3 * residuals / gaps)
    allowed = _EXACT_ENOUGH[sigma.dtype.itemsize] / CONVERGED_BELOW * sigma
    may_count = (sigma > floor / 2) | (sigma + residuals > floor)
    return xp.where(may_count, xp.maximum(turns, residuals / allowed), 0)


def _less_rounding(views: Views, sigma: Array, scores: Two) -> Array:
    """σ corrected by fresh products. Those in a basis were with longer columns, and round more."""
    change = 0
    for view, mine, others in zip(views, scores, scores[::-1], strict=True):
        coefficients = others * linalg.safe_reciprocal(sigma) - mine
        change += column_dots(coefficients, view.apply(coefficients) - mine)
    return sigma * (1 + change / 2)

"""The causal decoder: the modes of H that the output is most sensitive to, in either solver.

With G = E[g gᵀ] the second moment of the gradients, and A the covariance of H's whitened features
with H itself, the modes are the eigenvectors of A G Aᵀ, and τ² are its eigenvalues. They are found
as w̃ = A a, from G S a = τ² a with S = AᵀA, or directly if H has more columns than features.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import while_loop, xp
from rjax.numerics.derivatives import CustomJVP, first_order_only, nan_unless, stop_gradient
from rjax.numerics.linalg import column_dots, matmul
from rjax.numerics.pytree import pytree, static
from rjax.solvers import moments
from rjax.solvers.dual import DualView
from rjax.solvers.interface import Modes, PairDiagnostics, Penalty, Scaled, diagnose, pad_modes
from rjax.solvers.moments import Moments, reference_block
from rjax.solvers.primal import CONVERGED_BELOW, PrimalView, landmark_gains

_FLOOR = 32  # in units of ε, on τ²
_SPARE = 4  # further modes, since rounding along a loud direction of H can pass for a strong one
_FAR_FROM_ONE = 1 / 16  # ties are judged as among correlations, of which the top is this


def gradient_moments(name: str, gradients: Array, weights: Array, width: int) -> Moments:
    """Of one batch, whose rows each hold one or more gradients of this `width`."""
    draws, unevenness = _draws(gradients, weights, width)
    block = moments.Centered(xp.zeros(width, weights.dtype), draws)
    found = moments.gather({_block(name): block}, weights, [(_block(name), _block(name))])
    fourth = unevenness[None] * linalg.safe_reciprocal(found.weight)
    return Moments(found.weight, found.means | {_block(name, 4): fourth}, found.products)


def given_gradient_moments(name: str, moment: Array, fourth: Array) -> Moments:
    """From G and Σ p² ‖g‖⁴, for weights p that sum to 1."""
    means = {_block(name): xp.zeros(len(moment), moment.dtype), _block(name, 4): fourth[None]}
    return Moments(xp.ones((), moment.dtype), means, {(_block(name), _block(name)): moment})


def _block(name: str, power: int = 2) -> str:
    return f"{name} to the power {power}"


def _draws(gradients: Array, weights: Array, width: int) -> tuple[Array, Array]:
    """√p g, with a row for each gradient; and Σ p² ‖g‖⁴."""
    draws = (xp.asarray(gradients, weights.dtype) * linalg.safe_sqrt(weights)[:, None]).reshape(
        -1, width
    )
    return draws, xp.sum(linalg.squared_norms(stop_gradient(draws)) ** 2)


class _Candidates(NamedTuple):
    """As in `Modes`, with b = Aᵀw̃ as `patterns`, and Σ τ² over all modes as `total`."""

    coefficients: Array
    vectors: Array
    covectors: Array
    patterns: Array
    total: Array


@pytree
class Sensitivity:
    """The statistics of the gradients. They take the place of Y's view, and need no whitening.

    Attributes:
        moment: G; or None, where `draws` has fewer numbers.
        draws: Else √p g.
        states: For the dual solver, √p times H, centred and less what the covariates explain.
        means: Of H.
        reference: The covariance of H with the function that fixes signs.
        fourth: Σ p² ‖g‖⁴.
    """

    moment: Array | None
    draws: Array | None
    states: Array | None
    means: Array
    reference: Array
    fourth: Array
    name: str = static()

    rank = None

    @staticmethod
    def of(sums: Moments, name: str) -> "Sensitivity":
        moment = sums.covariance(_block(name), _block(name))
        reference = sums.partial_covariance(reference_block(name), name)[0]
        fourth = sums.means[_block(name, 4)][0] / sums.weight
        return Sensitivity(moment, None, None, sums.means[name], reference, fourth, name)

    @staticmethod
    def of_rows(
        states: Array, gradients: Array, weights: Array, covariates: Array | None, reference: Array
    ) -> "Sensitivity":
        """`covariates` are orthonormal under the `weights`."""
        (means, centered), root = moments.center(states, weights), linalg.safe_sqrt(weights)
        if covariates is not None:
            basis = root[:, None] * covariates
            centered = centered - matmul(basis, matmul(basis.T, centered))
        draws, fourth = _draws(gradients, weights, len(means))
        held = (None, draws) if len(draws) < len(means) else (linalg.cross_product(draws), None)
        return Sensitivity(*held, centered, means, matmul(root * reference, centered), fourth, "")

    def whiten(self, ridge: Penalty) -> "Sensitivity":
        return self

    @property
    def ridge(self) -> Scaled:
        return Scaled(self.noise, self._diagonal().sum(), 1 + self.noise)

    @property
    def noise(self) -> Array:
        return xp.zeros((), self.means.dtype)

    @property
    def missed_share(self) -> Array:
        return self.noise

    def effective_dimension(self) -> Array:
        """The number of columns of H, or NaN if G is not finite."""
        return nan_unless(xp.isfinite(self.ridge.trace), self.noise + len(self.means))

    def offsets(self, coefficients: Array) -> Array:
        return matmul(self.means, coefficients)

    def reference_covariances(self, modes: Modes) -> Array:
        return matmul(self.reference, modes.outer_coefficients)

    def apply(self, columns: Array) -> Array:
        """G columns."""
        if self.draws is None:
            return matmul(self.moment, columns)  # pyright: ignore[reportArgumentType]
        return matmul(self.draws.T, matmul(self.draws, columns))

    def between(self, rows: Array) -> Array:
        """rows G rowsᵀ."""
        if self.draws is None:
            return linalg.symmetrize(matmul(rows, self.apply(rows.T)))
        return linalg.cross_product(matmul(self.draws, rows.T))

    def modes(self, inner: DualView | PrimalView, count: int) -> Modes:
        """The top `count` modes. Those that rounding could have made are zeros."""
        solve = self._dual if isinstance(inner, DualView) else self._primal
        *columns, total = solve(inner, count + _SPARE)  # pyright: ignore[reportArgumentType]
        norms = column_dots(columns[1], columns[2])
        # The norms were 1 in the eigenproblem, unless all that it saw of a mode was rounding.
        rescale = xp.where(xp.abs(norms - 1) < 0.5, linalg.rsqrt(linalg.nonzero(norms)), 0)
        *columns, patterns = (each * rescale for each in columns)
        moved, eps = self.apply(patterns), linalg.epsilon(norms.dtype)
        squares = column_dots(patterns, moved)
        blur = eps * stop_gradient(matmul(self._diagonal(), patterns**2))
        squares = xp.where(squares > _FLOOR * blur, squares, 0)

        order = xp.argsort(-squares, stable=True)
        tau = linalg.safe_sqrt(squares[order])
        kept = (
            pad_modes(xp.where(tau > 0, each[:, order], 0), count)
            for each in (moved * linalg.safe_reciprocal(linalg.safe_sqrt(squares)), *columns)
        )
        outer, coefficients, vectors, covectors = kept
        tau, blur = pad_modes(tau, count + 1), pad_modes(blur[order], count + 1)
        tau = nan_unless(xp.isfinite(total), tau)
        gains = None
        if isinstance(inner, PrimalView) and inner.covariance.from_gram:
            relative = stop_gradient(tau[:count] * linalg.safe_reciprocal(tau[0]))
            gains = landmark_gains(stop_gradient(vectors), relative).max()
            gains = xp.minimum(gains, stop_gradient(inner.missed_share))
        diagnostics = self._diagnose(tau, blur, total, gains)
        return Modes(tau[:count], outer, coefficients, vectors, covectors, diagnostics)

    def _diagnose(
        self, tau: Array, blur: Array, total: Array, gains: Array | None
    ) -> PairDiagnostics:
        """From k + 1 strengths, the rounding error of their squares, and any landmarks' gains."""
        top, eps = stop_gradient(tau[0]), linalg.epsilon(tau.dtype)
        unit = linalg.nonzero(top) / _FAR_FROM_ONE
        errors = (blur * linalg.safe_reciprocal(2 * stop_gradient(tau)))[:-1]
        floor = xp.sqrt(_FLOOR * xp.maximum(blur.max(), eps * top**2))
        residual = errors.max() * linalg.safe_reciprocal(top)
        found = diagnose(
            tau[:-1] / unit,
            tau[-1] / unit,
            floor=floor / unit,
            blur=errors / unit + 32 * eps * _FAR_FROM_ONE,
            residual=residual,
            converged=residual < CONVERGED_BELOW,
            shortfall=None if gains is None else xp.stack([0 * gains, gains]),
        )
        # As in a sample covariance, a mode's square errs by its own size and by all that follow.
        squares = stop_gradient(tau[:-1] ** 2)
        following = xp.maximum(stop_gradient(total) - xp.cumsum(squares), 0)
        inverse = linalg.safe_reciprocal(stop_gradient(self.ridge.trace))
        share = xp.minimum(self.fourth * inverse * inverse, 1)
        noise = xp.where(squares > 0, xp.sqrt(share * (2 * squares + following)) / 2, 0)
        return dataclasses.replace(
            found, floor=floor, gaps=found.gaps * unit, total=total, noise=stop_gradient(noise)
        )

    def _dual(self, inner: DualView, count: int) -> _Candidates:
        states = self.states
        assert states is not None
        if len(states) < states.shape[1]:
            moment = self.between(states)
            smoother = linalg.add_diagonal(-linalg.cross_product(inner.inverse), 1.0)
            c = top_eigenvectors(moment, smoother, count)
        else:
            moment = self.moment
            assert moment is not None
            missed = factorize.times_upper(states.T, inner.inverse.T).T
            smoother = linalg.cross_product(states) - linalg.cross_product(missed)
            c = matmul(states, top_eigenvectors(moment, smoother, count))
        g = inner.resolve(c)
        patterns, total = matmul(states.T, c - g), xp.sum(moment * smoother)
        return _Candidates(inner.expansion(g), c - g, c, patterns, total)

    def _primal(self, inner: PrimalView, count: int) -> _Candidates:
        moves = matmul(inner.covariance.crosses[self.name], inner.whitener).T
        if len(moves) <= moves.shape[1]:
            moment = self.between(moves)
            vectors, total = top_eigenvectors(moment, None, count), xp.trace(moment)
        else:
            assert self.moment is not None
            products = linalg.cross_product(moves)
            vectors = matmul(moves, top_eigenvectors(self.moment, products, count))
            total = xp.sum(self.moment * products)
        patterns = matmul(moves.T, vectors)
        return _Candidates(matmul(inner.whitener, vectors), vectors, vectors, patterns, total)

    def _diagonal(self) -> Array:
        return xp.diag(self.moment) if self.draws is None else column_dots(self.draws, self.draws)  # pyright: ignore[reportArgumentType]


@functools.partial(CustomJVP, nondiff_argnums=(2,))
def top_eigenvectors(moment: Array, products: Array | None, count: int) -> Array:
    """The top a in G S a = λ a, with aᵀ S a = 1. G and S may be singular, and None is I.

    The derivative is finite at ties, and leaves out the turn within one.
    """
    return _decompose(moment, products, count)[1]


@top_eigenvectors.defjvp
def _top_eigenvectors_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (moment, products), (d_moment, d_products) = first_order_only(primals), tangents
    values, vectors = _decompose(moment, products, len(moment))
    vectors = vectors + 0 * moment[0, 0]  # so that a second derivative raises
    top, own = vectors[:, :count], values[:count]
    duals = vectors if products is None else matmul(products, vectors)
    push, stretch = matmul(d_moment, duals[:, :count]), 0
    if products is not None:
        stretched = matmul(d_products, top)
        push, stretch = push + matmul(moment, stretched), matmul(vectors.T, stretched) / 2
    push = push * linalg.safe_reciprocal(own)
    along, differences = matmul(duals.T, push), own - values[:, None]
    apart = xp.abs(differences) > math.sqrt(linalg.epsilon(own.dtype)) * own
    turn = along * values[:, None] * linalg.safe_reciprocal(differences)
    return top, push + matmul(vectors, xp.where(apart, turn, -along - stretch))


def _decompose(moment: Array, products: Array | None, count: int) -> tuple[Array, Array]:
    root, matrix = None, moment
    if products is not None:
        root = _root(stop_gradient(moment))
        matrix = matmul(root.T, matmul(stop_gradient(products), root))
    values, vectors = factorize.top_eigenpairs(matrix, count)
    live = values > _FLOOR * linalg.epsilon(values.dtype) * xp.abs(values[0])
    values = xp.where(live, values, 0)
    if root is not None:
        vectors = matmul(root, vectors) * linalg.safe_reciprocal(xp.sqrt(values))
    return values, xp.where(live, vectors, 0)


def _root(moment: Array) -> Array:
    """L, with L Lᵀ as close to G as rounding lets a Cholesky factor be."""
    moment, eps = linalg.zero_unless_finite(moment), linalg.epsilon(moment.dtype)
    sizes = linalg.safe_sqrt(xp.diag(moment))
    inverse = linalg.safe_reciprocal(sizes)
    scaled = inverse[:, None] * moment * inverse

    def attempt(jitter: Array) -> tuple[Array, Array]:
        return jitter, factorize.cholesky(linalg.add_diagonal(scaled, jitter))

    def fails(state: tuple[Array, Array]) -> Array:
        return xp.isnan(state[1][-1, -1]) & (state[0] < 1)

    first = attempt(xp.asarray(4 * eps * np.sqrt(len(moment)), moment.dtype))
    return sizes[:, None] * while_loop(fails, lambda state: attempt(4 * state[0]), first)[1]

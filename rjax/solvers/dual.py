"""The dual solver: views held as Gram matrices, the modes of two of them, and their derivative.

With G the centred Gram matrix and p the weights, K = √p G √p / λ, and the ridge smoother is
P = K (I + K)⁻¹. For a mode with correlation σ, c is its eigenvector of T (see `krylov`) and
    g = (I + K₂)⁻¹ c        h = P₂ c = c − g        a = (I + K₁)⁻¹ h
so that h holds the inner scores and σc the outer ones, each times √p.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, while_loop, xp
from rjax.numerics.derivatives import CustomJVP, first_order_only, nan_unless, stop_gradient
from rjax.numerics.linalg import column_dots, matmul, without
from rjax.numerics.pytree import pytree
from rjax.solvers import chebyshev, krylov
from rjax.solvers.interface import Modes, Penalty, Scaled, diagnose, pad_modes, scale_ridge
from rjax.solvers.krylov import Pair

# Bounds the steps of the derivative's linear solve, at 500 in float32.
_SMALLEST_RELATIVE_GAP = 1e-4
_FEW_ROWS = 1024  # with more, the rounding errors of a plain product average out
_MOST_JITTER = 1024  # in units of the noise


def center_gram(gram: Array, weights: Array) -> tuple[Array, Array]:
    """The centred Gram matrix, and the weighted means of its columns."""

    def once(matrix: Array) -> tuple[Array, Array]:
        means = matmul(matrix, weights)
        shift = means - matmul(weights, means) / 2
        return matrix - (shift[:, None] + shift), means

    # Sums of nearly equal entries round alike, and what one pass leaves would be a mode of its own.
    rough, means = once(gram)
    return once(rough)[0], means


@pytree
class Gram:
    """The statistics of one view.

    Attributes:
        matrix: √p G √p, in a unit near its trace.
        trace: tr C.
        size: What the rounding of the entries goes by: tr C, or more if a constant dwarfs it.
        weights: p, which sums to 1.
        means: The column means that centring removed.
        removed: Orthonormal columns for the covariates, along which `matrix` is null.
        reference: For an outer view, √p times the centred function that fixes signs.
    """

    matrix: Array
    trace: Array
    size: Array
    weights: Array
    means: Array
    removed: Array | None
    reference: Array | None

    @staticmethod
    def of(
        gram: Array,
        weights: Array,
        varies: Array | bool = True,
        covariates: Array | None = None,
        reference: Array | None = None,
    ) -> "Gram":
        """`covariates` are orthonormal under p. If nothing `varies`, G is only rounding."""
        matrix, means = center_gram(gram, weights)
        root = linalg.safe_sqrt(weights)
        trace, size = Gram.sizes(xp.diag(gram), means, weights, varies)
        matrix *= xp.where(varies, root / linalg.unit_of(trace), 0)[:, None] * root
        removed = None if covariates is None else root[:, None] * covariates
        if removed is not None:
            matrix = linalg.symmetrize(without(removed, without(removed, matrix).T))
        if reference is not None:
            reference = root * (reference - matmul(weights, reference))
        return Gram(matrix, trace, size, weights, means, removed, reference)

    @staticmethod
    def sizes(
        diagonal: Array, means: Array, weights: Array, varies: Array | bool
    ) -> tuple[Array, Array]:
        """Return the `trace` and the `size`."""
        trace = xp.where(varies, matmul(weights, diagonal - means), 0)
        return trace, xp.where(
            varies, xp.maximum(xp.abs(trace), matmul(weights, xp.abs(diagonal)) / 8), 0
        )

    @staticmethod
    def gain(ridge: Penalty, trace: Array, size: Array) -> tuple[Array, Scaled, Array]:
        """Return the `gain`, the `ridge` and the `noise` of a `DualView`."""
        scaled = scale_ridge(ridge, trace)
        gain = 1 / xp.where(size == 0, 1, scaled.ridge)
        return (
            gain,
            scaled,
            linalg.epsilon(gain.dtype) * (1 + stop_gradient(size / scaled.unit * gain)),
        )

    def whiten(self, ridge: Penalty) -> "DualView":
        gain, scaled, noise = Gram.gain(ridge, self.trace, self.size)
        return DualView(self, gain, factorize.inverse_factor(self.matrix * gain), scaled, noise)


@pytree
class DualView:
    """A whitened view, with K = `gain` · `gram.matrix`.

    Attributes:
        inverse: The inverse of the Cholesky factor of I + K.
        ridge: λ.
        noise: The rounding error of K, about ε/ρ.
    """

    gram: Gram
    gain: Array
    inverse: Array
    ridge: Scaled
    noise: Array

    rank = None

    @property
    def missed_share(self) -> Array:
        return xp.zeros_like(self.noise)

    def scaled_gram(self) -> Array:
        """K, as a new array."""
        return self.gram.matrix * self.gain

    def apply(self, columns: Array) -> Array:
        """K columns."""
        return matmul(self.gram.matrix, columns) * self.gain

    def resolve(self, columns: Array) -> Array:
        """(I + K)⁻¹ columns."""
        return factorize.apply_inverse(self.inverse, columns)

    def project(self, columns: Array) -> Array:
        """P columns."""
        return columns - self.resolve(columns)

    def leverages(self) -> Array:
        return xp.maximum(1 - linalg.squared_norms(self.inverse.T), 0)

    def effective_dimension(self) -> Array:
        """tr P."""
        return self.leverages().sum()

    def features(self) -> Array:
        """An (N, N) matrix F with F Fᵀ = √p G √p, to within `noise` · λ."""
        return self._root() * linalg.safe_sqrt(self.ridge.absolute)

    def whitened(self) -> Array:
        """An (N, N) matrix Z with Z Zᵀ = P, to within `noise`."""
        root = self._root()
        return factorize.divide_right(root, linalg.add_diagonal(matmul(root.T, root), 1.0))

    def principal_features(self) -> tuple[Array, Array]:
        """F turned to have orthogonal columns, and their variances. Carries no gradient."""
        values, vectors = factorize.eigh(self.scaled_gram())
        values = xp.maximum(values, 0) * stop_gradient(self.ridge.absolute)
        return vectors * xp.sqrt(values), values

    def expansion(self, coefficients: Array) -> Array:
        """Weights on the centred k(·, rowᵢ) that extend K `coefficients` / √p to new rows."""
        if self.gram.removed is not None:  # K is blind to rounding there, but k(·, rowᵢ) is not
            coefficients = without(self.gram.removed, coefficients)
        scale = linalg.safe_sqrt(self.gram.weights) * self.gain / self.ridge.unit
        return scale[:, None] * coefficients

    def offsets(self, coefficients: Array) -> Array:
        return xp.zeros_like(coefficients[0])

    def reference_covariances(self, modes: Modes) -> Array:
        assert self.gram.reference is not None
        return matmul(self.gram.reference, modes.covectors)

    @compiled(2)  # so that two pairs of one shape are traced once
    def modes(self, inner: "DualView", count: int) -> Modes:
        """The top `count` modes. Those at or below the floor are zeros."""
        pair = krylov.pair_of(*stop_gradient((self, inner)))
        ritz = krylov.top_modes(pair, count)
        spectrum = pad_modes(ritz.values, count + 1)
        live = pair.above_floor(spectrum)
        following = xp.max(xp.where(live & (np.arange(count + 1) < count), 0, spectrum))
        *columns, squares = _refine(pair, ritz.vectors)
        strengths = xp.sqrt(xp.clip(pad_modes(squares, count + 1), 0, 1))
        strengths = linalg.running_min(xp.where(live, strengths, 0))

        found = _Eigenmodes(strengths[:count], *(pad_modes(array, count) for array in columns))
        inputs = [(view.gram.matrix, view.gain) for view in (self, inner)]
        sigma, c, g, a = _attach(*inputs, pair, found, spectrum[:count], following)
        sigma = nan_unless(~xp.isnan(ritz.error), sigma)
        diagnostics = diagnose(
            sigma,
            strengths[count],
            floor=xp.sqrt(pair.floor_squared),
            blur=xp.asarray(4 * linalg.epsilon(sigma.dtype), sigma.dtype),
            residual=ritz.error,
            converged=ritz.error < krylov.CONVERGED_BELOW,
        )
        coefficients = self.expansion(a * linalg.safe_reciprocal(sigma)), inner.expansion(g)
        return Modes(sigma, *coefficients, c - g, c, diagnostics)

    def _root(self) -> Array:
        """K (K + δ)^(−½), which unlike the Cholesky factor of K + δ is still null where K is."""
        matrix = self.scaled_gram()
        fixed = stop_gradient(matrix)

        def fails(jitter: Array) -> Array:  # equal rows round alike, and can need many `noise`
            factor = factorize.cholesky(linalg.add_diagonal(fixed, jitter))
            return xp.isnan(factor[-1, -1]) & (jitter < _MOST_JITTER * self.noise)

        jitter = 2 * while_loop(fails, lambda jitter: 4 * jitter, stop_gradient(self.noise))
        return factorize.divide_right(matrix, linalg.add_diagonal(matrix, jitter))


class _Eigenmodes(NamedTuple):
    sigma: Array
    c: Array
    g: Array
    a: Array


def _refine(pair: Pair, c: Array) -> tuple[Array, Array, Array, Array]:
    """c, g and a, and σ² = hᵀP₁h / cᵀh less the first-order effect of rounding in the solves."""
    product = linalg.careful_matmul if len(c) <= _FEW_ROWS else matmul
    g = pair.inner.resolve(c)
    h = c - g
    a = pair.outer.resolve(h)
    outer_error = column_dots(a, h - a - product(pair.outer.gram.matrix, a) * pair.outer.gain)
    inner_error = column_dots(g, h - product(pair.inner.gram.matrix, g) * pair.inner.gain)
    squares = (column_dots(h, h - a) - outer_error) * linalg.safe_reciprocal(column_dots(c, h))
    return c, g, a, squares * (1 - inner_error)


@CustomJVP
def _attach(
    outer: tuple, inner: tuple, pair: Pair, modes: _Eigenmodes, values: Array, following: Array
) -> _Eigenmodes:
    """`modes`, as a differentiable function of the matrix and the gain of each view."""
    return modes


@_attach.defjvp
def _attach_jvp(primals: tuple, tangents: tuple) -> tuple[_Eigenmodes, _Eigenmodes]:
    outer, inner, pair, modes, values, following = primals
    d_outer, d_inner = tangents[:2]
    # The solved quantities are made to depend on the inputs, so that a second derivative raises.
    nothing = 0 * first_order_only(outer[0][0, 0] + inner[0][0, 0] + outer[1] + inner[1])
    modes = jax.tree.map(lambda array: array + nothing, modes)
    sigma, c, g, a = modes
    h, live = c - g, sigma > 0
    values = jnp.where(live, values, 1)
    push_outer, push_inner = _change(pair.outer, d_outer, a), _change(pair.inner, d_inner, g)

    d_squares = column_dots(a, push_outer) + sigma**2 * column_dots(g, push_inner)
    d_sigma = d_squares * linalg.safe_reciprocal(2 * sigma)

    # dT c, split into a turn among the kept modes and a move out of their span.
    push = (1 + values) * (push_outer + pair.through_outer(push_inner - push_outer))
    inside = matmul(h.T, push)
    differences = values - values[:, None]
    tie = math.sqrt(linalg.epsilon(c.dtype))
    apart = jnp.abs(differences) > tie * jnp.maximum(values, values[:, None])
    turn = linalg.symmetrize(inside) * jnp.where(apart, linalg.safe_reciprocal(differences), 0)
    turn = turn - linalg.symmetrize(matmul(g.T, push_inner)) / 2

    def deflate(columns: Array) -> Array:
        return columns - matmul(c, matmul(h.T, columns))

    # A tie with a mode left out has no derivative. A nominal gap keeps the result modest.
    gaps = 1 - following / values
    gaps = jnp.where(gaps > tie / 4, jnp.maximum(gaps, _SMALLEST_RELATIVE_GAP), 0.05)
    outside = chebyshev.solve(
        lambda x: values * x - deflate(pair.apply(x)),
        deflate(push),
        low=values * jnp.where(live, gaps, 1),
        high=values * 1.01,
        tolerance=1e-4 if c.dtype == jnp.float32 else 1e-9,
    )
    d_c = matmul(c, turn) + deflate(outside)
    d_g = pair.inner.resolve(d_c - push_inner)
    d_a = pair.outer.resolve(d_c - d_g - push_outer)
    return modes, _Eigenmodes(d_sigma, d_c, d_g, d_a)


def _change(view: DualView, tangents: tuple[Array, Array], columns: Array) -> Array:
    """dK columns, from the tangents of the matrix and of the gain."""
    d_matrix, d_gain = tangents
    return matmul(d_matrix, columns) * view.gain + matmul(view.gram.matrix, columns) * d_gain

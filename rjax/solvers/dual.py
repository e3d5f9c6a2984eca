"""The dual solver: the modes of two Gram views, and their derivative.

For a mode with correlation σ, c is its eigenvector of T (see `krylov`) and

    g = (I + K₂)⁻¹ c        h = P₂ c = c − g        a = (I + K₁)⁻¹ h

so that h holds the inner scores and σc the outer ones, each times √p.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.control import first_order_only, nan_unless
from rjax.numerics.linalg import column_dots, matmul
from rjax.solvers import chebyshev, krylov
from rjax.solvers.gram_view import GramView
from rjax.solvers.krylov import Pair
from rjax.solvers.modes import Modes, diagnose, pad_modes

# Bounds the steps of the derivative's linear solve, at 500 in float32.
_SMALLEST_RELATIVE_GAP = 1e-4
_FEW_ROWS = 1024  # with more, the rounding errors of a plain product average out


class _Eigenmodes(NamedTuple):
    sigma: Array
    c: Array
    g: Array
    a: Array


def dual_modes(outer: GramView, inner: GramView, count: int) -> Modes:
    """The top `count` modes. Those at or below the floor are zeros."""
    pair = krylov.pair_of(*lax.stop_gradient((outer, inner)))
    ritz = krylov.top_modes(pair, count)
    spectrum = pad_modes(ritz.values, count + 1)
    live = pair.above_floor(spectrum)
    largest_left_out = jnp.max(jnp.where(live.at[count].set(False), 0, spectrum))

    *columns, squares = _refine(pair, ritz.vectors)
    strengths = lax.cummin(
        jnp.where(live, jnp.sqrt(jnp.clip(pad_modes(squares, count + 1), 0, 1)), 0)
    )
    modes = _Eigenmodes(strengths[:count], *(pad_modes(array, count) for array in columns))
    sigma, c, g, a = _attach(
        outer.scaled_gram, inner.scaled_gram, pair, modes, spectrum[:count], largest_left_out
    )
    sigma = nan_unless(~jnp.isnan(ritz.error), sigma)

    diagnostics = diagnose(
        sigma,
        strengths[count],
        floor=jnp.sqrt(pair.floor_squared),
        blur=jnp.asarray(4 * linalg.epsilon(sigma.dtype), sigma.dtype),
        residual=ritz.error,
        converged=ritz.error < krylov.CONVERGED_BELOW,
    )
    coefficients = outer.expansion(a * linalg.safe_reciprocal(sigma)), inner.expansion(g)
    return Modes(sigma, *coefficients, c - g, c, diagnostics)


def _refine(pair: Pair, c: Array) -> tuple[Array, Array, Array, Array]:
    """c, g and a, and σ² = hᵀP₁h / cᵀh less the first-order effect of rounding in the solves."""
    g = pair.inner.resolve(c)
    h = c - g
    a = pair.outer.resolve(h)
    product = linalg.careful_matmul if len(c) <= _FEW_ROWS else matmul
    outer_error = column_dots(a, h - a - product(pair.outer.scaled_gram, a))
    inner_error = column_dots(g, h - product(pair.inner.scaled_gram, g))
    squares = (column_dots(h, h - a) - outer_error) * linalg.safe_reciprocal(column_dots(c, h))
    return c, g, a, squares * (1 - inner_error)


@jax.custom_jvp
def _attach(
    outer: Array, inner: Array, pair: Pair, modes: _Eigenmodes, values: Array, following: Array
) -> _Eigenmodes:
    """`modes`, as a differentiable function of the two matrices K that they were solved from."""
    return modes


@_attach.defjvp
def _attach_jvp(primals: tuple, tangents: tuple) -> tuple[_Eigenmodes, _Eigenmodes]:
    pair, modes, values, following = _tied_to(primals)
    d_outer, d_inner = tangents[:2]
    sigma, c, g, a = modes
    h, live = c - g, sigma > 0
    values = jnp.where(live, values, 1)
    push_outer, push_inner = matmul(d_outer, a), matmul(d_inner, g)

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


def _tied_to(primals: tuple) -> tuple[Pair, _Eigenmodes, Array, Array]:
    """The solved quantities, made to depend on the two K so that a second derivative raises."""
    outer, inner, pair, modes, values, following = primals
    nothing = 0 * first_order_only(outer[0, 0] + inner[0, 0])
    return pair, jax.tree.map(lambda array: array + nothing, modes), values, following

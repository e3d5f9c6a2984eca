"""The effective dimension tr K(I + K)⁻¹, estimated from a few products with K.

Features F with F Fᵀ near K have theirs exactly. With M = (I + F Fᵀ)⁻¹, the rest is the mean of
zᵀM z − zᵀ(I + K)⁻¹z over random signs z (Hutchinson, 1989), which conjugate gradients find.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import while_loop, xp
from rjax.numerics.linalg import column_dots, matmul

PROBES = 16
_SETTLED, _MOST_STEPS = 2e-3, 32


class _Step(NamedTuple):
    """`sizes` are the residuals' squared norms under M, which bound what `rest` has yet to lose."""

    rest: Array
    residuals: Array
    directions: Array
    sizes: Array
    number: Array


def estimated_dimension(times: Callable[[Array], Array], features: Array, signs: Array) -> Array:
    """`times` multiplies columns by K, and `signs` are the z."""
    # At this size `inverse_factor` would work in blocks, which are slow to compile.
    factor = factorize.cholesky(linalg.add_diagonal(linalg.cross_product(features), 1.0))
    inverse = factorize.invert_lower(factor)
    within = len(inverse) - xp.sum(inverse * inverse)

    def preconditioned(columns: Array) -> Array:
        solved = factorize.apply_inverse(inverse, matmul(features.T, columns))
        return columns - matmul(features, solved)

    def unsettled(state: _Step) -> Array:
        is_rough = state.sizes.mean() > _SETTLED * (within + state.rest)
        return is_rough & (state.number < _MOST_STEPS)

    def step(state: _Step) -> _Step:
        images = state.directions + times(state.directions)
        lengths = state.sizes * linalg.safe_reciprocal(column_dots(state.directions, images))
        residuals = state.residuals - lengths * images
        sizes = column_dots(residuals, smooth := preconditioned(residuals))
        directions = smooth + sizes * linalg.safe_reciprocal(state.sizes) * state.directions
        rest = state.rest - xp.mean(lengths * state.sizes)
        return _Step(rest, residuals, directions, sizes, state.number + 1)

    guesses = preconditioned(signs)
    missed = times(guesses) - matmul(features, matmul(features.T, guesses))
    rest, directions = xp.mean(column_dots(guesses, missed)), preconditioned(missed)
    start = _Step(rest, missed, directions, column_dots(missed, directions), xp.zeros((), np.int32))
    return within + xp.maximum(while_loop(unsettled, step, start).rest, 0)

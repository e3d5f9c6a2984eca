"""The inverse square root of a covariance matrix that may be singular."""

from typing import NamedTuple

import numpy as np
from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import run_if, xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul

# In units of ε: an eigenvalue of the correlation matrix is null below the larger of these two.
_NULL_RELATIVE = 20  # times the top eigenvalue: the error of `eigh`
_NULL_ABSOLUTE = 200  # the error of a long sum of equal terms, as one-hot features give
_QUICK_EIGH = 128  # up to this size, it is not worth trying to spare


class Whitening(NamedTuple):
    """`matrix`ᵀ (C + λI) `matrix` is the identity where `kept`, and `matrix` is zero elsewhere.

    There, `lost` has the directions that were dropped, whitened as far as rounding allows.
    """

    matrix: Array
    kept: Array
    lost: Array


def whitening(covariance: Array, ridge: Array | float = 0.0) -> Whitening:
    """Whiten C + λI, dropping the directions that rounding cannot tell from null."""
    dtype, size = covariance.dtype, len(covariance)
    eps = linalg.epsilon(dtype)
    diagonal = xp.diag(covariance) + ridge
    varies = diagonal > np.finfo(dtype).tiny / eps
    rescale = stop_gradient(xp.where(varies, linalg.rsqrt(diagonal), 0))
    correlation = rescale[:, None] * linalg.add_diagonal(covariance, ridge) * rescale

    unchanged = (xp.eye(size, dtype=dtype), xp.ones(size, bool), xp.zeros_like(covariance))

    def range_basis(matrix: Array) -> tuple[Array, Array, Array]:
        values, vectors = factorize.eigh(matrix)
        kept = values > _null_below(values[-1])
        vectors = vectors * linalg.rsqrt(xp.maximum(values, eps))
        basis, lost = xp.where(kept, vectors, 0), xp.where(kept, 0, vectors)
        # At full rank the Cholesky factor alone keeps the result smooth in the data.
        return xp.where(kept.all(), unchanged[0], basis), kept, lost

    may_be_singular = ~(ridge > 4 * _NULL_RELATIVE * eps * xp.trace(covariance)) | ~varies.all()
    if size > _QUICK_EIGH:
        may_be_singular = run_if(
            may_be_singular,
            _has_faint_direction,
            stop_gradient(correlation),
            otherwise=may_be_singular,
        )
    basis, kept, lost = run_if(
        may_be_singular, range_basis, stop_gradient(correlation), otherwise=unchanged
    )
    reduced = matmul(basis.T, matmul(correlation, basis))
    padded = linalg.add_diagonal(linalg.symmetrize(reduced), (~kept).astype(dtype))
    matrix = factorize.divide_right(basis, padded)
    return Whitening(rescale[:, None] * matrix, kept, rescale[:, None] * lost)


def _null_below(top: Array) -> Array:
    return linalg.epsilon(top.dtype) * xp.maximum(_NULL_RELATIVE * top, _NULL_ABSOLUTE)


def _has_faint_direction(correlation: Array) -> Array:
    """False if a Cholesky factor, at a fraction of the price of `eigh`, shows that none is null."""
    null = _null_below(xp.linalg.norm(correlation))
    return xp.isnan(factorize.cholesky(linalg.add_diagonal(correlation, -2 * null))[-1, -1])

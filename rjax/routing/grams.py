"""Building blocks on Gram matrices: make one, centre one, route three."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.kernels import rows as kernel_rows
from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.fitted import FittedKernel
from rjax.numerics import checks, linalg
from rjax.numerics.arguments import compute_dtype
from rjax.numerics.checks import Valid
from rjax.numerics.control import nan_gradient_unless, nan_unless
from rjax.routing import engine, gram_fit
from rjax.routing import problem as problems
from rjax.routing.diagnostics import announce
from rjax.routing.methods import Exact
from rjax.routing.problem import NoRidge, Problem, RidgeOption
from rjax.routing.results import Summary
from rjax.routing.route import DEFAULT_KERNEL, checked_ranks
from rjax.routing.weights import checked_weights, normalize
from rjax.solvers.gram_view import center_gram, gram_view, row_weights


def fit_kernel(
    rows: ArrayLike, *, kernel: BaseKernel = DEFAULT_KERNEL, weights: ArrayLike | None = None
) -> FittedKernel:
    """Freeze a kernel's bandwidth and scaling at their values for `rows`.

    Example:
        >>> import numpy as np, rjax
        >>> print(rjax.fit_kernel(np.array([0.0, 1.0, 3.0])).bandwidth)
        2.0
    """
    return _fit_kernel(problems.pose({"rows": rows}, kernel=kernel, weights=weights))


def gram(
    rows: ArrayLike, others: ArrayLike | None = None, *, kernel: BaseKernel = DEFAULT_KERNEL
) -> Float[Array, "n m"]:
    """k(rowsᵢ, othersⱼ), with the kernel fitted to `rows`. `others` defaults to `rows`."""
    return fit_kernel(rows, kernel=kernel)(rows, others)


def center(gram: ArrayLike, *, weights: ArrayLike | None = None) -> Float[Array, "n n"]:
    """The Gram matrix of the same features, less their weighted mean."""
    (matrix,), raw, valid = _checked_grams({"gram": gram}, weights)
    share = row_weights(normalize(raw, matrix.dtype), matrix)
    return nan_unless(valid, center_gram(matrix, share)[0])


def route_grams(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | tuple[int, int] = 8,
    ridge: RidgeOption = None,
    weights: ArrayLike | None = None,
) -> Summary:
    """The routing of three (N, N) Gram matrices, centred or not. Options are those of `route`.

    With no columns to take signs from, each outer mode gets a positive covariance with the first
    row of its Gram matrix. So here the signs, alone, depend on the order of the rows.
    """
    ranks, given = checked_ranks(k), {"x": x, "h": h, "y": y}
    grams, weights, valid = _checked_grams(given, weights)
    ridges = []
    for name, option in problems.one_each("ridge", ridge, given).items():
        view_ridge, ridge_valid = problems.checked_ridge(name, option)
        if isinstance(view_ridge, NoRidge):
            raise ValueError(f"ridge on {name} must be positive for a Gram matrix")
        ridges.append(view_ridge)
        valid &= ridge_valid
    summary = _route_grams(grams, ridges, weights, valid, ranks)
    announce(summary.converged, summary.R, summary.problems)
    return summary


@jax.jit
def _fit_kernel(problem: Problem) -> FittedKernel:
    return nan_unless(problem.valid, engine.fit_kernels(problem)["rows"])


def _checked_grams(
    given: dict[str, ArrayLike], weights: ArrayLike | None
) -> tuple[list[Array], Array | None, Valid]:
    arrays = problems.aligned_views(given)
    dtype = compute_dtype(*arrays.values())
    weights, valid = checked_weights(weights, len(next(iter(arrays.values()))), dtype)
    grams = []
    for name, array in arrays.items():
        if array.shape[0] != array.shape[1]:
            raise ValueError(f"{name} must be a square Gram matrix, not of shape {array.shape}")
        matrix, finite = kernel_rows.checked_rows(name, array, Linear())
        symmetric = checks.evaluate_now(_is_symmetric, matrix, dtype)
        valid &= finite & checks.require(symmetric, f"{name} must be a symmetric Gram matrix")
        grams.append(matrix.astype(dtype))
    return grams, weights, valid


@jax.jit(static_argnums=1)
def _is_symmetric(matrix: Array, dtype: np.dtype) -> Array:
    matrix = matrix.astype(dtype)
    return jnp.abs(matrix - matrix.T).max() <= 1e-4 * jnp.abs(matrix).max()


@jax.jit(static_argnums=4)
def _route_grams(
    grams: list[Array], ridges: list, weights: Array | None, valid: Valid, ranks: tuple[int, int]
) -> Summary:
    rows, dtype = len(grams[0]), grams[0].dtype
    x, h, y = (
        gram_fit.Unwhitened(
            linalg.symmetrize(nan_gradient_unless(valid, matrix)),
            problems.concrete_ridge(ridge, rows, weights, dtype),
            normalize(weights, dtype),
            varies=jnp.any(matrix != matrix[0, 0]),
        )
        for matrix, ridge in zip(grams, ridges, strict=True)
    )
    shared = gram_view(*h)
    sides = [
        gram_fit.solve_side(outer, outer.gram[0], shared, count)
        for outer, count in zip((x, y), ranks, strict=True)
    ]
    pairs = [side.modes for side in sides]
    views = {"x": sides[0].diagnostics, "h": gram_fit.describe(shared), "y": sides[1].diagnostics}
    (encoder, decoder), views = nan_unless(valid, (pairs, views))
    return engine.summarize(views, encoder, decoder, Exact())

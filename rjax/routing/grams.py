"""Fitted kernels and Gram matrices, and the routing of three of those."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import checked_ranks, require
from rjax.inputs.rows import Rows, checked_rows
from rjax.inputs.views import NUMBERS, as_view
from rjax.kernels.base import BaseKernel
from rjax.kernels.sample import Sample
from rjax.kernels.wrappers import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, evaluate_now, xp
from rjax.numerics.derivatives import nan_unless
from rjax.routing import definition
from rjax.routing.diagnostics import announced
from rjax.routing.options import (
    DEFAULT_KERNEL,
    NoRidge,
    Options,
    RidgeOption,
    ViewPlan,
    checked_options,
)
from rjax.routing.results import Summary
from rjax.routing.statistics import Statistics
from rjax.solvers.dual import Gram, center_gram


@eager
def fit_kernel(
    rows: ArrayLike,
    *,
    kernel: BaseKernel = DEFAULT_KERNEL,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> FittedKernel:
    """Freeze a kernel's bandwidth and scaling at their values for some rows.

    Args:
        rows: A view, as for `route`.
        kernel, mask, weights: As for `route`.

    Returns:
        A `FittedKernel`, to call on rows or to pass as `kernel`.

    Example:
        >>> import numpy as np, rjax
        >>> print(rjax.fit_kernel(np.array([0.0, 1.0, 3.0])).bandwidth)
        2.0
    """
    options = checked_options(kernel, None, None, None, ["rows"])
    return _fit_kernel(
        options.read({"rows": rows}, mask=mask, weights=weights).only(rows="rows"), options
    )


@eager
def gram(
    rows: ArrayLike, others: ArrayLike | None = None, *, kernel: BaseKernel = DEFAULT_KERNEL
) -> Float[Array, "n m"]:
    """The Gram matrix of two sets of rows.

    Args:
        rows: (n, d) or (n,). The kernel is fitted to these.
        others: (m, d) or (m,). None is `rows`.
        kernel: Any kernel.

    Returns:
        k(rowsᵢ, othersⱼ), of shape (n, m).

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([1.0, 2.0], [3.0], kernel=rjax.Linear())).T)
        [[3. 6.]]
    """
    return fit_kernel(rows, kernel=kernel)(rows, others)


@eager
def center(gram: ArrayLike, *, weights: ArrayLike | None = None) -> Float[Array, "n n"]:
    """Centre a Gram matrix.

    Args:
        gram: A symmetric (N, N) matrix.
        weights: As for `route`.

    Returns:
        The Gram matrix of the same features, less their weighted mean.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.center(np.eye(2)))[0])
        [ 0.5 -0.5]
    """
    rows = _checked_grams({"gram": gram}, weights)
    return nan_unless(rows.valid, center_gram(rows.views["gram"], rows.all_shares())[0])


@eager
def route_grams(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | tuple[int, int] = 8,
    ridge: RidgeOption = None,
    weights: ArrayLike | None = None,
) -> Summary:
    """The routing of three Gram matrices.

    With no columns to take signs from, each outer mode gets a positive covariance with the first
    row of its Gram matrix. So here the signs, alone, depend on the order of the rows.

    Args:
        x, h, y: Symmetric (N, N) matrices, centred or not.
        k, ridge, weights: As for `route`, but a ridge must be positive.

    Returns:
        A `Summary`: with no kernel, it cannot score new rows.

    Example:
        >>> import numpy as np, rjax
        >>> same = rjax.gram(np.arange(30) % 2, kernel=rjax.Delta())
        >>> print(np.asarray(rjax.route_grams(same, same, same, k=1, ridge=0.5).sigma).round(3))
        [0.5]
    """
    ranks, options = checked_ranks(k), checked_options(DEFAULT_KERNEL, ridge, None, None)
    for name, given in options.ridges.items():
        if isinstance(given, NoRidge):
            raise ValueError(f"ridge on {name} must be positive for a Gram matrix")
    return announced(
        _route_grams(_checked_grams({"x": x, "h": h, "y": y}, weights), options, ranks)
    )


@compiled()
def _fit_kernel(rows: Rows, options: Options) -> FittedKernel:
    kernel = options.kernels["rows"].fit(Sample.of(rows, "rows"))
    return nan_unless(rows.valid & options.valid, FittedKernel.of(kernel, rows, "rows"))


def _checked_grams(given: dict[str, ArrayLike], weights: ArrayLike | None) -> Rows:
    given = {name: as_view(name, matrix) for name, matrix in given.items()}
    rows = checked_rows(given, dict.fromkeys(given, NUMBERS), weights=weights, to_fit=False)
    grams, valid = {}, rows.valid
    for name, matrix in rows.views.items():
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"{name} must be a square Gram matrix, not of shape {matrix.shape}")
        symmetric = evaluate_now(_is_symmetric, matrix, rows.dtype)
        valid &= require(symmetric, f"{name} must be a symmetric Gram matrix")
        grams[name] = matrix.astype(rows.dtype)
    return rows.but(views=grams, valid=valid)


@compiled(1)
def _is_symmetric(matrix: Array, dtype: np.dtype) -> Array:
    matrix = matrix.astype(dtype)
    return xp.abs(matrix - matrix.T).max() <= 1e-4 * xp.abs(matrix).max()


@compiled(2)
def _route_grams(rows: Rows, options: Options, k: tuple[int, int]) -> Summary:
    found, plan = {}, ViewPlan("gram", len(rows), len(rows))
    for name, matrix in rows.guarded(options.valid).views.items():
        varies, matrix = xp.any(matrix != matrix[0, 0]), linalg.symmetrize(matrix)
        sums = Gram.of(matrix, rows.all_shares(), varies, reference=matrix[0])
        found[name] = Statistics(sums, None, None, rows.valid & options.valid, plan)
    views = definition.whiten_all(found, options, rows.counted(), rows.dtype)
    return definition.routing(**views, k=k).summary

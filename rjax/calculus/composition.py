"""Routing to a function of the output, by composing operators."""

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.inputs.arguments import require_count
from rjax.kernels.base import BaseKernel
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import checked_routing, fitted_scores, frozen_options
from rjax.routing.observe import AS_BEFORE, with_output
from rjax.routing.results import Routing
from rjax.routing.whitened import PairScores, pair_modes, whiten_as
from rjax.solvers.interface import Ridge


@pytree
class Composition:
    """The routing to Z, if the decoder C̃_HZ is taken to be C̃_HY C̃_YZ.

    Attributes:
        sigma, R, tau: As in a `Routing`. `observe` gives them without that assumption.
        residual: ‖C̃_XZ − C̃_XY C̃_YZ‖ / ‖C̃_XZ‖, in the Frobenius norm.
        decoder_residual: The same with H in place of X.
    """

    sigma: Float[Array, " k1"]
    R: Float[Array, "k1 k"]
    tau: Float[Array, " k"]
    residual: Float[Array, ""]
    decoder_residual: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = showing("sigma", "R", "tau", "residual", "decoder_residual", "converged")


@eager
def compose(
    routing: Routing,
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    z: ArrayLike,
    *,
    k: int | None = None,
    kernel: BaseKernel | None = None,
    ridge: Ridge | None = AS_BEFORE,
    mask: ArrayLike | None = None,
) -> Composition:
    """Route to a function z of the output, by composing with the decoder that was fitted to y.

    The residuals are 0 for linear kernels, a linear function and λ = 0. A ridge leaves some even
    for z = y.

    Args:
        routing: A result of `route`.
        x, h, y: The rows that it was fitted on, in their order.
        z: The function's values on those rows.
        k, kernel, ridge: For `z`, as for `observe`. Each defaults to what `y` was given.
        mask: That of the fit, which is remembered if it is not given.

    Returns:
        A `Composition`: `sigma`, `R` and `tau` for `z`, and the residuals of composing.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> r = rjax.route(x, x, x, k=2, kernel=rjax.Linear(), ridge=0)
        >>> c = rjax.calculus.compose(r, x, x, x, x * [2, -1])
        >>> print(np.asarray(c.tau).round(2), f"{c.residual:.2f}")
        [1. 1.] 0.00
    """
    scores, rows = fitted_scores(checked_routing(routing), {"x": x, "h": h, "y": y}, mask)
    count = len(routing.tau) if k is None else require_count("k", k)
    whitened = [whiten_as(rows, frozen_options(routing), role) for role in "xhy"]
    observed, options = with_output(routing, rows, "z", z, kernel, ridge)
    new = whiten_as(observed.only(z="y"), options, "y", "z")
    pair = pair_modes(new, whitened[1], count, through=whitened[2])

    features = whitened[0].z, whitened[1].z, whitened[2].z, new.z
    matrix, tau, from_x, from_h = _compose(*features, scores.w, new.weights, pair)
    converged = routing.converged & new.diagnostics.resolved & xp.isfinite(matrix).all()
    return Composition(routing.sigma, matrix, tau, from_x, from_h, converged)


def composition_residual(first: Array, middle: Array, last: Array) -> Array:
    """‖Z₁ᵀ (I − P₂) Z₃‖ / ‖Z₁ᵀ Z₃‖, for three whitened views."""
    direct = matmul(first.T, last)
    left = direct - matmul(matmul(first.T, middle), matmul(middle.T, last))
    return linalg.safe_norm(left) * linalg.safe_reciprocal(linalg.safe_norm(direct))


@compiled()
def _compose(
    x: Array, h: Array, y: Array, z: Array, w: Array, shares: Array, pair: PairScores
) -> tuple[Array, Array, Array, Array]:
    through_y = matmul(y, matmul(y.T, pair.outer)) * linalg.safe_reciprocal(pair.correlations)
    matrix = matmul(w.T * linalg.safe_sqrt(shares), through_y)
    residuals = composition_residual(x, y, z), composition_residual(h, y, z)
    return nan_unless(xp.isfinite(w).all(), (matrix, pair.correlations, *residuals))

"""An observable of the output, routed by composing operators."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.kernels.base import BaseKernel
from rjax.numerics import linalg
from rjax.numerics.checks import require_count
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.routing.fitted_rows import fitted_scores
from rjax.routing.observe import AS_BEFORE
from rjax.routing.options import frozen_options
from rjax.routing.pairs import factor, floor_of
from rjax.routing.problem import aligned_views
from rjax.routing.results import Routing
from rjax.solvers.ridge import Ridge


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
) -> Composition:
    """Route to `z`, a function of y, through the decoder that was fitted to y.

    The residuals are 0 for linear kernels, a linear function and λ = 0. A ridge leaves some even
    for z = y. x, h and y are the fitted rows, and the options are those of `observe`.
    """
    scores, shares = fitted_scores(routing, x, h, y)
    views = aligned_views({"x": x, "h": h, "y": y, "z": z})
    count = len(routing.tau) if k is None else require_count("k", k)
    options, before = frozen_options(routing), routing.provenance
    whitened = [options.whiten(role, views[role]) for role in "xhy"]
    chosen: dict[str, Any] = {
        "kernel": before.y.kernel if kernel is None else kernel,
        "ridge": before.y.ridge if ridge is AS_BEFORE else ridge,
    }
    new = options.but(method=before.method).using("y", **chosen).whiten("y", views["z"], "z")
    w = scores.w * linalg.safe_sqrt(shares)[:, None]
    floor = floor_of(*(view.diagnostics for view in (*whitened[1:], new)))
    features = [view.z for view in (*whitened, new)]
    matrix, tau, from_x, from_h = _compose(*features, w, new.sign_reference, floor, count)
    converged = routing.converged & new.diagnostics.resolved & jnp.isfinite(matrix).all()
    return Composition(routing.sigma, matrix, tau, from_x, from_h, converged)


def composition_residual(first: Array, middle: Array, last: Array) -> Array:
    """‖Z₁ᵀ (I − P₂) Z₃‖ / ‖Z₁ᵀ Z₃‖, for three whitened views."""
    direct = matmul(first.T, last)
    left = direct - matmul(matmul(first.T, middle), matmul(middle.T, last))
    return linalg.safe_norm(left) * linalg.safe_reciprocal(linalg.safe_norm(direct))


@jax.jit(static_argnums=7)
def _compose(
    x: Array, h: Array, y: Array, z: Array, w: Array, reference: Array, floor: Array, count: int
) -> tuple[Array, Array, Array, Array]:
    through_y = matmul(y, matmul(y.T, z))
    modes = factor(matmul(through_y.T, h), matmul(reference, z), floor, count)
    matrix = matmul(w.T, matmul(through_y, modes.left)) * linalg.safe_reciprocal(modes.values)
    residuals = composition_residual(x, y, z), composition_residual(h, y, z)
    return nan_unless(jnp.isfinite(w).all(), (matrix, modes.values, *residuals))

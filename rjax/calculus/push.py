"""`push`: move H along each encoder mode, and measure the response of Y."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.calculus.ablation import on_changed_rows
from rjax.calculus.directions import numeric_rows
from rjax.numerics import linalg
from rjax.numerics.backend import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import any_scores, checked_routing
from rjax.routing.results import Routing, require_observed
from rjax.stats.regression import center


@pytree
class Push:
    """The response of output mode k to a push of H along Cov(H, wⱼ).

    Attributes:
        measured: The derivative through the model, averaged over the rows.
        predicted: Rⱼₖ τₖ, which is what observation leads one to expect.
        mismatch: ‖measured − predicted‖ / ‖predicted‖. It is 1 if the model ignores the push.
    """

    measured: Float[Array, "k1 k2"]
    predicted: Float[Array, "k1 k2"]
    mismatch: Float[Array, ""]

    __repr__ = showing("measured", "predicted", "mismatch")


def push(
    routing: Routing,
    h: ArrayLike,
    downstream: Callable[[Array], Array],
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> Push:
    """Push H along each encoder mode, and compare the model's response with what R predicts.

    The two agree for a linear system, and differ where a skip connection carries the signal. They
    also differ where a mode is not linear in H: see `directions(...).encoder_r2`.

    A push moves all that correlates with a mode, so a response does not show that the model reads
    the mode itself. `causal.effects` holds the other variables fixed.

    Args:
        routing: A result of `route`, whose kernels on H and Y are not for labels.
        h: Any rows of H.
        downstream: Maps all those rows, shaped as `h` is, to Y, and holds fixed whatever does
            not pass through H. It must be differentiable by `jax.jvp`.
        mask, weights, covariates: Those of these rows. The fitted rows keep their own by default.

    Returns:
        A `Push`: the `measured` and the `predicted` responses, and their relative `mismatch`.

    Example:
        H predicts Y, but the model takes Y from X by a skip connection and ignores the push.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> r = rjax.route(x, x, x, k=2, kernel=rjax.Linear())
        >>> print(f"{rjax.calculus.push(r, x, lambda h: x + 0 * h).mismatch:.1f}")
        1.0
    """
    scores, checked = any_scores(checked_routing(routing), {"h": h}, mask, weights, covariates)
    require_observed(routing)
    shares = checked.all_shares()
    rows, kernel = numeric_rows(routing, checked), routing.kernels["y"]
    if kernel.compares_labels:
        raise ValueError("routing has a kernel for labels on y, which have no derivative")
    run = on_changed_rows(downstream, h, checked, routing.kernels["h"])
    _, valid = kernel.accept("the output of downstream", run(jnp.zeros_like(rows)))

    def mean_scores(shift: Array) -> Array:
        return matmul(
            shares, cast(Array, routing.scores(y=run(jnp.broadcast_to(shift, rows.shape))).v)
        )

    patterns = matmul(scores.w.T * shares, center(rows, shares))
    measured = lax.map(lambda p: jax.jvp(mean_scores, (jnp.zeros_like(p),), (p,))[1], patterns)
    predicted = routing.R * routing.tau
    mismatch = linalg.safe_norm(measured - predicted) / linalg.safe_norm(predicted)
    return nan_unless(valid, Push(measured, predicted, mismatch))

"""How far an error in the encoder and the decoder can move the modes and R."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_scalar
from rjax.inputs.rows import row_shares
from rjax.numerics import linalg
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import checked_routing, fitted_provenance
from rjax.routing.results import Routing, require_observed


@pytree
class Bounds:
    """Bounds on the modes and R, for operators that are within `errors` of the fitted ones.

    Attributes:
        errors: Of the encoder and the decoder, in operator norm. No σ or τ moves further.
        encoder, decoder: The angle by which each mode can turn; π/2 if its gap allows anything.
        R: How far each entry can move, up to the signs of its modes.
    """

    errors: Float[Array, " 2"]
    encoder: Float[Array, " k1"]
    decoder: Float[Array, " k2"]
    R: Float[Array, "k1 k2"]

    __repr__ = showing("errors", "encoder", "decoder", "R")


def perturbation_bounds(routing: Routing, *, error: ArrayLike | None = None) -> Bounds:
    """Bound how far an error in the encoder and the decoder can turn the modes and move R.

    By Wedin's theorem with two-sided gaps, sin θⱼ ≤ √2 ε / (gapⱼ − ε), and `|ΔRⱼₖ| ≤ θⱼ + θₖ`.

    Args:
        routing: A result of `route`.
        error: ε, in operator norm. None estimates it for each pair as (√d₁ + √d₂) / √N, from the
            effective dimensions. That is the usual size of sampling error for independent rows,
            and no guarantee.

    Returns:
        `Bounds`: the angle by which each mode can turn, and how far each entry of R can move.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=200)
        >>> r = rjax.route(x, x, x, k=1, kernel=rjax.Linear(), ridge=0)
        >>> bounds = rjax.stats.perturbation_bounds(r, error=0.01)
        >>> print(f"{bounds.encoder[0]:.3f} {bounds.R[0, 0]:.3f}")
        0.014 0.029
    """
    checked_routing(routing)
    valid = error is None or require_scalar("error", error, zero_ok=True)
    if error is None:
        require_observed(routing)
        before = fitted_provenance(routing)
        shares = row_shares(before.weights, before.rows, routing.R.dtype)
        roots = [linalg.safe_sqrt(v.effective_dimension) for v in (routing.x, routing.y, routing.h)]
        errors = (jnp.stack(roots[:2]) + roots[2]) * jnp.linalg.norm(shares)
    else:
        errors = jnp.full(2, error, routing.R.dtype)
    return nan_unless(valid, _bounds(errors, routing.encoder.gaps, routing.decoder.gaps))


@jax.jit
def _bounds(errors: Array, *gaps: Array) -> Bounds:
    def turn(error: Array, gap: Array) -> Array:
        lost = gap <= (1 + math.sqrt(2)) * error
        sine = math.sqrt(2) * error / jnp.where(lost, np.inf, gap - error)
        return jnp.where(lost, np.pi / 2, jnp.arcsin(sine))

    encoder, decoder = turn(errors[0], gaps[0]), turn(errors[1], gaps[1])
    return Bounds(errors, encoder, decoder, jnp.minimum(encoder[:, None] + decoder, 2))

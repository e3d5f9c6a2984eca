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
from rjax.numerics.backend import nan_unless
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import checked_routing, fitted_provenance
from rjax.routing.results import Routing


@pytree
class Bounds:
    """Worst cases, for operators that are each within `errors` of the fitted ones.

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
    """sin θⱼ ≤ √2 ε / (gapⱼ − ε) by Wedin's theorem, with two-sided gaps; |ΔRⱼₖ| ≤ θⱼ + θₖ.

    `error` is ε. None estimates it for each pair as (√d₁ + √d₂) / √N, from the effective
    dimensions. That is the usual size of sampling error for independent rows, and no guarantee.
    """
    checked_routing(routing)
    valid = error is None or require_scalar("error", error, zero_ok=True)
    if error is None:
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

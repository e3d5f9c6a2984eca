"""The data-processing bound on unwhitened spectra, with its constant measured."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.kernels.bandwidths import on_one_scale
from rjax.numerics import linalg
from rjax.numerics.checks import require_scalar
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.routing.options import frozen_options
from rjax.routing.results import Routing
from rjax.routing.whitened import WhitenedView
from rjax.solvers.gram_view import GramView
from rjax.solvers.modes import pad_modes
from rjax.solvers.primal import FeatureRows
from rjax.solvers.ridge import Relative
from rjax.stats.splits import take

SLACKS = (1e-1, 1e-2, 1e-3)


@pytree
class Contraction:
    """With s the singular values of C_XH, each step has s′ⱼ ≤ κ √(sⱼ² + (δ/N) ‖C_XX‖), for any δ.

    All layers share one kernel here: its bandwidth is the geometric mean of their own.

    Attributes:
        encoder, decoder: The top singular values of C_XH and of C_HY.
        slacks: δ / N, as shares of the mean of tr C before and after the step.
        kappa: κ² is the top eigenvalue of (G′, G + δI). At or below 1 the step contracts. If it
            keeps growing as the slack falls, the step makes features that the kernel lacked.
        encoder_bound, decoder_bound: The tightest bound on each later spectrum, among the slacks.
    """

    encoder: Float[Array, "layers k1"]
    decoder: Float[Array, "layers k2"]
    slacks: Float[Array, " slacks"]
    kappa: Float[Array, "steps slacks"]
    encoder_bound: Float[Array, "steps k1"]
    decoder_bound: Float[Array, "steps k2"]

    __repr__ = showing("encoder", "decoder", "slacks", "kappa")


def contraction(
    routings: Sequence[Routing],
    x: ArrayLike,
    hs: Sequence[ArrayLike],
    y: ArrayLike,
    slacks: Sequence[ArrayLike],
    subset: np.ndarray | None,
) -> Contraction:
    if not isinstance(slacks, tuple | list) or not slacks:
        raise ValueError(f"slacks must be a list of one or more numbers, not {slacks!r}")
    for slack in slacks:
        require_scalar("each of slacks", slack)

    def rows(array: ArrayLike | None) -> Array:
        return array if subset is None else take(array, subset)  # pyright: ignore[reportReturnType]

    frozen = [frozen_options(routing) for routing in routings]
    frozen = [o.but(weights=rows(o.weights), covariates=rows(o.covariates)) for o in frozen]
    outer = [frozen[0].whiten(role, rows(view)).features for role, view in (("x", x), ("y", y))]
    kernels = on_one_scale([routing.kernels["h"] for routing in routings])
    dtype, ranks = frozen[0].dtype, routings[0].R.shape
    shares = jnp.asarray(slacks, dtype)

    def whiten(layer: int, ridge: Relative | Array) -> WhitenedView:
        options = frozen[layer].using("h", kernel=kernels[layer], ridge=ridge)
        return options.whiten("h", rows(hs[layer]))

    spectra, traces, kappas, deltas = [], [], [], []
    for layer in range(len(hs)):
        view = whiten(layer, Relative(1.0))  # so that λ is tr C
        features = view.features
        traces.append(view.diagnostics.ridge)
        spectra.append(
            [_spectrum(a, features, count) for a, count in zip(outer, ranks, strict=True)]
        )
        if layer:
            deltas.append(shares * linalg.nonzero(traces[-2] + traces[-1]) / 2)
            kappas.append([_kappa(whiten(layer - 1, d).form, features, d) for d in deltas[-1]])

    encoder, decoder = (jnp.stack(side) for side in zip(*spectra, strict=True))
    kappa, delta = jnp.array(kappas), jnp.stack(deltas)
    bounds = [
        _bound(side, _spectrum(features, features, 1), kappa, delta)
        for side, features in zip((encoder, decoder), outer, strict=True)
    ]
    return Contraction(encoder, decoder, shares, kappa, *bounds)


@jax.jit(static_argnums=2)
def _spectrum(left: Array, right: Array, count: int) -> Array:
    cross = matmul(left.T, right)
    return nan_unless(jnp.isfinite(cross).all(), pad_modes(linalg.singular_values(cross), count))


@jax.jit
def _kappa(before: GramView | FeatureRows, after: Array, ridge: Array) -> Array:
    """Since (G + δI)⁻¹ = (I − P) / δ, for the smoother P at that ridge."""
    return linalg.safe_sqrt(_spectrum(after, after - before.project(after), 1)[0] / ridge)


@jax.jit
def _bound(spectra: Array, norm: Array, kappa: Array, delta: Array) -> Array:
    padded = linalg.safe_sqrt(spectra[:-1, None] ** 2 + delta[..., None] * norm)
    return jnp.min(kappa[..., None] * padded, 1)

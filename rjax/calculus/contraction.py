"""The data-processing bound on unwhitened spectra, with its constant measured."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_scalar
from rjax.inputs.rows import Rows
from rjax.kernels.base import BaseKernel
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import frozen_options
from rjax.routing.results import Routing
from rjax.routing.whitened import WhitenedView, whiten_as
from rjax.solvers.dual import DualView
from rjax.solvers.interface import Relative, pad_modes
from rjax.solvers.primal import FeatureRows

SLACKS = (1e-1, 1e-2, 1e-3)


@pytree
class Contraction:
    """The unwhitened spectra of each layer, and the data-processing bound on them.

    With s the singular values of C_XH, each step has s′ⱼ ≤ κ √(sⱼ² + (δ/N) ‖C_XX‖), for any δ.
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
    routings: Sequence[Routing], fitted: Sequence[Rows], slacks: Sequence[ArrayLike]
) -> Contraction:
    """Compute each layer's unwhitened spectra, and each step's bound.

    `fitted` has x, h and y for each layer, on the fitted rows or on some of them.
    """
    if not isinstance(slacks, tuple | list) or not slacks:
        raise ValueError(f"slacks must be a list of one or more numbers, not {slacks!r}")
    for slack in slacks:
        require_scalar("each of slacks", slack)

    frozen = [frozen_options(routing) for routing in routings]
    outer = [whiten_as(fitted[0], frozen[0], role).features for role in "xy"]
    kernels = _on_one_scale([routing.kernels["h"] for routing in routings])
    shares, ranks = xp.asarray(slacks, fitted[0].dtype), routings[0].R.shape

    def whiten(layer: int, ridge: Relative | Array) -> WhitenedView:
        return whiten_as(fitted[layer], frozen[layer].using("h", kernels[layer], ridge), "h")

    spectra, traces, kappas, deltas = [], [], [], []
    for layer in range(len(fitted)):
        view = whiten(layer, Relative(1.0))  # so that λ is tr C
        features = view.features
        traces.append(view.diagnostics.ridge)
        spectra.append(
            [_spectrum(a, features, count) for a, count in zip(outer, ranks, strict=True)]
        )
        if layer:
            deltas.append(shares * linalg.nonzero(traces[-2] + traces[-1]) / 2)
            kappas.append([_kappa(whiten(layer - 1, d).form, features, d) for d in deltas[-1]])

    encoder, decoder = (xp.stack(side) for side in zip(*spectra, strict=True))
    kappa, delta = xp.array(kappas), xp.stack(deltas)
    bounds = [
        _bound(side, _spectrum(features, features, 1), kappa, delta)
        for side, features in zip((encoder, decoder), outer, strict=True)
    ]
    return Contraction(encoder, decoder, shares, kappa, *bounds)


def _on_one_scale(kernels: Sequence[BaseKernel]) -> list[BaseKernel]:
    """Give fitted kernels of one structure the geometric mean of their bandwidths and lengths."""
    changes: list[dict[str, Any]] = [{} for _ in kernels]
    if (field := kernels[0].length_field) is not None:
        mean = xp.exp(xp.log(xp.array([getattr(kernel, field) for kernel in kernels])).mean())
        changes = [{field: mean} for _ in kernels]
    for name in kernels[0].parts():
        for own, part in zip(
            changes, _on_one_scale([k.parts()[name] for k in kernels]), strict=True
        ):
            own[name] = part
    return [kernel.but(**own) for kernel, own in zip(kernels, changes, strict=True)]


@compiled(2)
def _spectrum(left: Array, right: Array, count: int) -> Array:
    cross = matmul(left.T, right)
    return nan_unless(xp.isfinite(cross).all(), pad_modes(factorize.singular_values(cross), count))


@compiled()
def _kappa(before: DualView | FeatureRows, after: Array, ridge: Array) -> Array:
    """κ² is the top eigenvalue of afterᵀ (G + δI)⁻¹ after, and (G + δI)⁻¹ = (I − P) / δ."""
    if isinstance(before, DualView):
        return linalg.safe_sqrt(_spectrum(after, before.resolve(after), 1)[0] / ridge)
    # As the cost of a ridge regression, which rounding in the fit changes only to second order.
    slopes = matmul(before.whitener, matmul(before.whitened().T, after))
    misfit = (after - matmul(before.centered, slopes)) * linalg.rsqrt(ridge)
    both = xp.vstack([misfit, slopes])
    return linalg.safe_sqrt(_spectrum(both, both, 1)[0])


@compiled()
def _bound(spectra: Array, norm: Array, kappa: Array, delta: Array) -> Array:
    padded = linalg.safe_sqrt(spectra[:-1, None] ** 2 + delta[..., None] * norm)
    return xp.min(kappa[..., None] * padded, 1)

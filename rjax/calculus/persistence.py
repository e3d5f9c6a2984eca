"""Persistence of modes across the bandwidths of the kernel on H."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from rjax.calculus.overlaps import Scored, outer_overlaps
from rjax.inputs.arguments import as_array, checked_ranks, require, require_scalar
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.pytree import pytree, showing
from rjax.routing.cells import Choice
from rjax.routing.fitted_rows import centered_scores
from rjax.routing.grid import read_layers, route_layers
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.routing.results import Routing
from rjax.stats.evaluate import evidence_on
from rjax.stats.splits import by_shifts, hold_out

_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
# Stricter than usual: every scale is a test, and noise that passes at one passes at the next.
_LEVEL = 0.01


@pytree
class Tracks:
    """One side's modes across scales. Index [s, j] is mode j at scale s, and t is another scale.

    Attributes:
        strengths, held_out: σ or τ, and the held-out correlation.
        significant: p ≤ 0.01 on the held-out rows.
        presence: [s, j, t] is the share of the mode that the significant modes at t span.
        partners: [s, j, t] is the mode at t that is most like it.
        lifetime: The length of the unbroken run of scales around s at which the mode is present.
            It is 0 for a mode that is not significant.
    """

    strengths: Float[Array, "scales k"]
    held_out: Float[Array, "scales k"]
    significant: Bool[Array, "scales k"]
    presence: Float[Array, "scales k scales"]
    partners: Int[Array, "scales k scales"]
    lifetime: Int[Array, "scales k"]

    __repr__ = showing("held_out", "lifetime")


@pytree
class Persistence:
    """The modes across bandwidths: `encoder` follows the uⱼ of X, and `decoder` the vₖ of Y."""

    scales: Float[Array, " scales"]
    encoder: Tracks
    decoder: Tracks
    converged: Bool[Array, ""]

    __repr__ = showing("scales", "encoder", "decoder", "converged")


def persistence(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    scales: Sequence[ArrayLike] | ArrayLike = _SCALES,
    least_presence: ArrayLike = 0.7,
    groups: Any = None,
    shifts: bool = False,
    held_out: float = 0.5,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Persistence:
    """Follow each mode across bandwidths of the kernel on H, validating the routing at each.

    X and Y are whitened alike at every scale, so their modes lie in one space. A mode is
    significant if its held-out p-value is at most 0.01.

    Args:
        x, h, y: Views, as for `route`.
        scales: Two or more positive, rising factors for H's bandwidth.
        least_presence: A mode is present at a scale if the significant modes there span this share
            of it, however they are ordered or mixed.
        groups, shifts, held_out: As for `validate`. Every scale uses the same split.
        kernel: One kernel, or one for each view. That of H must have a bandwidth.
        k, ridge, method, mask, weights, covariates, key: As for `validate`.

    Returns:
        A `Persistence`: for the `encoder` and the `decoder`, each mode's held-out correlation,
        `presence` and `lifetime` at each scale.

    Example:
        H holds X at both scales, and nothing of Y, which is noise.

        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 200, 2))
        >>> kernel = rjax.Linear(), rjax.RBF(), rjax.Linear()
        >>> p = rjax.calculus.persistence(x, x, noise, scales=[1, 2], k=2, kernel=kernel)
        >>> print(p.encoder.lifetime[0], p.decoder.lifetime[0])
        [2 2] [0 0]
    """
    ranks, options = checked_ranks(k), checked_options(kernel, ridge, method, key)
    if not (on_h := options.kernels["h"]).has_bandwidth:
        raise ValueError(f"kernel on h must have a bandwidth to vary, not be {on_h!r}")
    factors = as_array("scales", scales).astype(np.float32)
    if factors.ndim != 1 or len(factors) < 2:
        raise ValueError(f"scales must be two or more numbers, not of shape {factors.shape}")
    rising = (factors[0] > 0) & (factors[1:] > factors[:-1]).all()
    valid = require(rising, "scales must be positive and rising")
    valid &= require_scalar("least_presence", least_presence)

    given = {"mask": mask, "weights": weights, "covariates": covariates, "groups": groups}
    rows, layers = read_layers(options, x, [("h", h, on_h)], y, **given)
    shifts = by_shifts(rows, groups, shifts)
    split, fitted, tested = hold_out(rows, options.seed, shifts, held_out)
    choices = [Choice(factor, valid) for factor in factors]
    (routings,) = route_layers(fitted, layers, options.but(seed=split.fit_seed), ranks, choices)
    fitted, tested = (part.with_view("h", part.views["h[0]"], None) for part in (fitted, tested))

    def evidence(routing: Routing) -> tuple[Any, ...]:
        found = evidence_on(routing, tested, split.design, split.test_seed)
        return (found.encoder, found.decoder), found.significant(level=_LEVEL), routing.converged

    scored = [Scored(r.sigma, r.tau, centered_scores(r, fitted)) for r in routings]
    tests = list(map(evidence, routings))
    return _track(factors, scored, tests, fitted.all_shares(), least_presence, valid)


@jax.jit
def _track(
    scales: Array,
    scored: list[Scored],
    evidence: list[tuple[Any, ...]],
    shares: Array,
    least_presence: ArrayLike,
    valid: Array,
) -> Persistence:
    stack, (held_out, significant, converged) = (
        jax.tree.map(lambda *parts: jnp.stack(parts), *each) for each in (scored, evidence)
    )
    against_all = jax.vmap(outer_overlaps, (None, 0, None), out_axes=1)
    overlaps = jax.vmap(against_all, (0, None, None))(stack, stack, shares)
    later = jnp.arange(len(scales)) - jnp.arange(len(scales))[:, None, None]

    def tracks(strengths: Array, held_out: Array, significant: Array, overlaps: Array) -> Tracks:
        presence = jnp.minimum(jnp.sum(overlaps**2 * significant, -1), 1)
        absent = presence < least_presence
        start = jnp.max(jnp.where(absent & (later < 0), later, later[..., :1] - 1), -1)
        stop = jnp.min(jnp.where(absent & (later > 0), later, later[..., -1:] + 1), -1)
        lifetime = jnp.where(significant, stop - start - 1, 0)
        partners = jnp.abs(overlaps).argmax(-1)
        return Tracks(strengths, held_out, significant, presence, partners, lifetime)

    encoder, decoder = map(tracks, (stack.sigma, stack.tau), held_out, significant, overlaps)
    return nan_unless(valid, Persistence(scales, encoder, decoder, converged.all() & valid))

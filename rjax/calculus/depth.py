"""Routing across layers: the spectra of each, their bound, and the rotation of R between them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.contraction import SLACKS, Contraction, contraction
from rjax.calculus.overlaps import Scored, outer_overlaps
from rjax.inputs.arguments import as_layers, checked_ranks
from rjax.inputs.rows import Rows
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import centered_scores
from rjax.routing.grid import read_layers, route_layers
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.routing.results import Routing
from rjax.stats.alignment import carry


@pytree
class Depth:
    """The routings through L layers, and the changes over the L − 1 steps between them.

    Attributes:
        sigma, R, tau: What `route` gives for each layer.
        rotation: For each step, the angle in radians between u R vᵀ before and after it: 0 if the
            same input features go to the same output features. NaN if either R is 0.
        unwhitened: The spectra of the plain cross-covariances, and their bound.
    """

    sigma: Float[Array, "layers k1"]
    R: Float[Array, "layers k1 k2"]
    tau: Float[Array, "layers k2"]
    rotation: Float[Array, " steps"]
    unwhitened: Contraction
    converged: Bool[Array, ""]

    __repr__ = showing("sigma", "tau", "rotation", "converged")


@eager
def depth(
    x: ArrayLike,
    hs: Sequence[ArrayLike] | Mapping[str, ArrayLike],
    y: ArrayLike,
    *,
    slacks: Sequence[ArrayLike] = SLACKS,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Depth:
    """Route through each layer of a network, and measure how the routing changes with depth.

    Args:
        x, y: The inputs and the outputs.
        hs: Two or more layers on those rows, in order: a list or mapping of views, whose widths
            may differ, or one array of them.
        slacks: The values of δ / N at which to bound the unwhitened spectra, as shares of the
            layers' variance.
        k, kernel, ridge, method, mask, weights, covariates, key: As for `route`. Those for H
            serve every layer.

    Returns:
        A `Depth`: `sigma`, `R` and `tau` for each layer, the `rotation` of R in each step, and the
        `unwhitened` spectra with their bound.

    Example:
        Halving a layer leaves the routing as it was, and contracts the unwhitened spectra by ½.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> d = rjax.calculus.depth(x, [x, x / 2], x, k=2, kernel=rjax.Linear())
        >>> print(f"{d.rotation[0]:.1f} {d.unwhitened.kappa[0, -1]:.1f}")
        0.0 0.5
    """
    ranks, options = checked_ranks(k), checked_options(kernel, ridge, method, key)
    named = [(name, view, options.kernels["h"]) for name, view in as_layers("hs", hs).items()]
    if len(named) < 2:
        raise ValueError("hs must hold two or more layers")
    rows, layers = read_layers(
        options, x, named, y, mask=mask, weights=weights, covariates=covariates
    )
    routings = [each[0] for each in route_layers(rows, layers, options, ranks)]
    return across_layers(routings, rows, slacks=slacks)


def across_layers(
    routings: Sequence[Routing],
    rows: Rows,
    *,
    slacks: Sequence[ArrayLike] = SLACKS,
    subset: np.ndarray | None = None,
) -> Depth:
    """Build a `Depth` from each layer's routing and the `rows` that `read_layers` gave.

    `subset` picks the rows for the unwhitened spectra. None is all of them.
    """
    fitted = [rows.only(x="x", h=f"h[{place}]", y="y") for place in range(len(routings))]
    scores = map(centered_scores, routings, fitted)
    steps = [(Scored(r.sigma, r.tau, s), r.R) for r, s in zip(routings, scores, strict=True)]
    rotation = [_rotation(*a, *b, rows.all_shares()) for a, b in itertools.pairwise(steps)]
    some = fitted if subset is None else [each.take(subset) for each in fitted]
    unwhitened = contraction(routings, some, slacks)
    return Depth(
        sigma=xp.stack([routing.sigma for routing in routings]),
        R=xp.stack([routing.R for routing in routings]),
        tau=xp.stack([routing.tau for routing in routings]),
        rotation=xp.stack(rotation),
        unwhitened=unwhitened,
        converged=xp.stack([routing.converged for routing in routings]).all(),
    )


@compiled()
def _rotation(first: Scored, before: Array, second: Scored, after: Array, shares: Array) -> Array:
    shared = xp.sum(before * carry(after, *outer_overlaps(first, second, shares)))
    cosine = shared / (linalg.safe_norm(before) * linalg.safe_norm(after))
    return linalg.angle_of(cosine)

"""What happens with depth: the spectra by layer, their bound, and the turn of R."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.contraction import SLACKS, Contraction, contraction
from rjax.calculus.overlaps import Scored, outer_overlaps
from rjax.calculus.systems import as_layers
from rjax.numerics import linalg
from rjax.numerics.display import showing
from rjax.numerics.pytree import pytree
from rjax.routing.fitted_rows import fitted_scores
from rjax.routing.methods import Method
from rjax.routing.options import ROLES
from rjax.routing.problem import KernelOption, RidgeOption, one_each, pose
from rjax.routing.results import Routing
from rjax.routing.route import DEFAULT_KERNEL, route
from rjax.stats.alignment import carry


@pytree
class Depth:
    """L layers, and the L − 1 steps between them.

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
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Depth:
    """Route through each of two or more layers `hs`, in order, whose widths may differ.

    `slacks` are the δ / N of the bound, as shares of the layers' variance. Other options are those
    of `route`.
    """
    layers, kernels = as_layers("hs", hs), one_each("kernel", kernel, ROLES)
    if len(layers) < 2:
        raise ValueError("hs must hold two or more layers")
    for name, layer in layers.items():  # so that no layer fails after others have run
        pose({"x": x, name: layer}, kernel=(kernels["x"], kernels["h"]))
    options: dict[str, Any] = {"k": k, "kernel": kernel, "ridge": ridge, "method": method}
    options |= {"weights": weights, "covariates": covariates, "key": key}
    routings = [route(x, layer, y, **options) for layer in layers.values()]
    return across_layers(routings, x, list(layers.values()), y, slacks=slacks)


def across_layers(
    routings: Sequence[Routing],
    x: ArrayLike,
    hs: Sequence[ArrayLike],
    y: ArrayLike,
    *,
    slacks: Sequence[ArrayLike] = SLACKS,
    subset: np.ndarray | None = None,
) -> Depth:
    """`depth`, from routings of these rows. `subset` limits the rows of the unwhitened part."""
    fitted = [fitted_scores(r, x, h, y) for r, h in zip(routings, hs, strict=True)]
    steps = [(Scored(r.sigma, r.tau, s), r.R) for r, (s, _) in zip(routings, fitted, strict=True)]
    rotation = [_rotation(*a, *b, fitted[0][1]) for a, b in itertools.pairwise(steps)]
    unwhitened = contraction(routings, x, hs, y, slacks, subset)
    return Depth(
        sigma=jnp.stack([routing.sigma for routing in routings]),
        R=jnp.stack([routing.R for routing in routings]),
        tau=jnp.stack([routing.tau for routing in routings]),
        rotation=jnp.stack(rotation),
        unwhitened=unwhitened,
        converged=jnp.stack([routing.converged for routing in routings]).all(),
    )


@jax.jit
def _rotation(first: Scored, before: Array, second: Scored, after: Array, shares: Array) -> Array:
    shared = jnp.sum(before * carry(after, *outer_overlaps(first, second, shares)))
    cosine = shared / (linalg.safe_norm(before) * linalg.safe_norm(after))
    return linalg.angle_of(cosine)

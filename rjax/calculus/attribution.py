"""What reaches a behaviour: the weight of each path, and how far two behaviours share theirs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rjax.inputs.arguments import require, require_scalar
from rjax.numerics import linalg
from rjax.numerics.backend import evaluate_now, nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.results import Summary
from rjax.solvers.svd import top_triplets

LEAST_OVERLAP = 0.1
_SAME_ENCODER = 1e-4


@pytree
class Attribution:
    """`paths[j, k]` is σⱼ Rⱼₖ τₖ, and `mass` the sum of their squares.

    `encoder` and `decoder` are each mode's share of that mass. Read tied modes' shares as a sum.
    """

    paths: Float[Array, "k1 k2"]
    mass: Float[Array, ""]
    encoder: Float[Array, " k1"]
    decoder: Float[Array, " k2"]

    __repr__ = showing("paths", "mass", "encoder", "decoder")


@pytree
class Angles:
    """Principal angles, in radians and rising, between the input features that two routings use.

    Attributes:
        angles: π/2 beyond the smaller of `ranks`.
        ranks: The number of directions that each routing uses.
        forced: This many angles must be 0, because there are too few encoder modes for the two to
            avoid each other. They are no finding: keep more encoder modes.
    """

    angles: Float[Array, " k"]
    ranks: Int[Array, " 2"]
    forced: Int[Array, ""]

    __repr__ = showing("angles", "ranks", "forced")


def attribution(routing: Summary) -> Attribution:
    """The weight of each path from an input mode to an output mode. Takes a batch too."""
    _require_summary("routing", routing)
    paths = routing.sigma[..., None] * routing.R * routing.tau[..., None, :]
    mass = jnp.sum(paths**2, (-2, -1))
    shares = paths**2 * linalg.safe_reciprocal(mass)[..., None, None]
    return Attribution(paths, mass, shares.sum(-1), shares.sum(-2))


def observable_angles(
    first: Summary, second: Summary, *, least_overlap: ArrayLike = LEAST_OVERLAP
) -> Angles:
    """Do two observables read the same encoder modes? The angles between the columns of each R.

    The two must share their encoder, as `observe` makes them. A direction counts as used if its
    singular value in R exceeds `least_overlap`; weaker ones would point anywhere.
    """
    for name, routing in (("first", first), ("second", second)):
        _require_summary(name, routing)
        if routing.sigma.ndim != 1:
            raise ValueError(f"{name} is a batch of results; vmap over it")
    valid = require_scalar("least_overlap", least_overlap)
    same = first.sigma.shape == second.sigma.shape and evaluate_now(
        lambda pair: jnp.abs(pair[0] - pair[1]).max() <= _SAME_ENCODER, (first.sigma, second.sigma)
    )
    valid &= require(same, "second has another encoder than first; use observe, or compare")
    identity = jnp.eye(len(first.sigma), dtype=first.R.dtype)
    modes = jnp.count_nonzero(first.sigma)
    return nan_unless(valid, column_angles(first.R, second.R, identity, modes, least_overlap))


@jax.jit
def column_angles(
    first: Array, second: Array, overlaps: Array, room: Array, least_overlap: ArrayLike
) -> Angles:
    """Between the spans of two R, whose encoder modes have these `overlaps` and lie in `room`."""
    floor = jnp.asarray(least_overlap, first.dtype)
    bases = [top_triplets(matrix, floor, min(matrix.shape)).left for matrix in (first, second)]
    cross = matmul(bases[0].T, matmul(overlaps, bases[1]))
    angles = jnp.minimum(linalg.angle_of(linalg.singular_values(cross)), np.pi / 2)
    ranks = jnp.stack([basis.any(0).sum() for basis in bases])
    finite = jnp.isfinite(first.sum() + second.sum() + overlaps.sum())
    return Angles(nan_unless(finite, angles), ranks, jnp.maximum(ranks.sum() - room, 0))


def _require_summary(name: str, routing: object) -> None:
    if not isinstance(routing, Summary):
        raise ValueError(f"{name} must be a result of route, not {type(routing).__name__}")

"""The weight of each path through a routing, and the angles between two observables' routings."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rjax.inputs.arguments import require, require_scalar
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, eager, evaluate_now, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.results import Summary
from rjax.solvers.svd import top_triplets

LEAST_OVERLAP = 0.1
_SAME_ENCODER = 1e-4


@pytree
class Attribution:
    """The weights of the paths from input modes to output modes.

    Attributes:
        paths: [j, k] is σⱼ Rⱼₖ τₖ.
        mass: The sum of their squares.
        encoder, decoder: Each mode's share of that mass. Read tied modes' shares as a sum.
    """

    paths: Float[Array, "k1 k2"]
    mass: Float[Array, ""]
    encoder: Float[Array, " k1"]
    decoder: Float[Array, " k2"]

    __repr__ = showing("paths", "mass", "encoder", "decoder")


@pytree
class Angles:
    """Principal angles, in radians and rising, between the input features that two routings carry.

    Attributes:
        angles: π/2 beyond the smaller of `ranks`.
        ranks: The number of directions that each routing carries.
        forced: This many angles must be 0, because there are too few encoder modes for the two to
            avoid each other. They are no finding: keep more encoder modes.
    """

    angles: Float[Array, " k"]
    ranks: Int[Array, " 2"]
    forced: Int[Array, ""]

    __repr__ = showing("angles", "ranks", "forced")


@eager
def attribution(routing: Summary) -> Attribution:
    """Compute the weight σⱼ Rⱼₖ τₖ of each path from an input mode to an output mode.

    Args:
        routing: A result of `route`, its `summary`, or a batch of either.

    Returns:
        An `Attribution`: the `paths`, their squared `mass`, and each mode's share of it.

    Example:
        Y shares only the weaker encoder mode.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> print(np.asarray(rjax.calculus.attribution(r).encoder).round(1))
        [0. 1.]
    """
    _require_summary("routing", routing)
    paths = routing.sigma[..., None] * routing.R * routing.tau[..., None, :]
    mass = xp.sum(paths**2, (-2, -1))
    shares = paths**2 * linalg.safe_reciprocal(mass)[..., None, None]
    return Attribution(paths, mass, shares.sum(-1), shares.sum(-2))


@eager
def observable_angles(
    first: Summary, second: Summary, *, least_overlap: ArrayLike = LEAST_OVERLAP
) -> Angles:
    """Measure the principal angles between the encoder modes that two observables share with H.

    These are the angles between the column spaces of the two R.

    Args:
        first, second: Two routings, or their summaries, that share an encoder, as those from
            `observe` do.
        least_overlap: A direction counts if its singular value in R exceeds this. Weaker
            ones could point anywhere.

    Returns:
        An `Angles`, in radians: 0 for a direction that both have, and π/2 for unrelated ones.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> first = rjax.route(x, x, x * [1, 0], k=2, kernel=rjax.Linear())
        >>> second = rjax.observe(first, x, x * [0, 1])
        >>> found = rjax.calculus.observable_angles(first, second)
        >>> print(found.ranks, found.angles[0] > 1.4)  # one direction each, nearly orthogonal
        [1 1] True
    """
    for name, routing in (("first", first), ("second", second)):
        _require_summary(name, routing)
        if routing.sigma.ndim != 1:
            raise ValueError(f"{name} is a batch of results; vmap over it")
    valid = require_scalar("least_overlap", least_overlap)
    same = first.sigma.shape == second.sigma.shape and evaluate_now(
        lambda pair: xp.abs(pair[0] - pair[1]).max() <= _SAME_ENCODER, (first.sigma, second.sigma)
    )
    valid &= require(same, "second has another encoder than first; use observe, or compare")
    identity = xp.eye(len(first.sigma), dtype=first.R.dtype)
    modes = xp.count_nonzero(first.sigma)
    return nan_unless(valid, column_angles(first.R, second.R, identity, modes, least_overlap))


@compiled()
def column_angles(
    first: Array, second: Array, overlaps: Array, room: Array, least_overlap: ArrayLike
) -> Angles:
    """Return the principal angles between the column spaces of two R.

    `overlaps` has the cosines between their encoder modes, which span `room` dimensions together.
    """
    floor = xp.asarray(least_overlap, first.dtype)
    bases = [top_triplets(matrix, floor, min(matrix.shape)).left for matrix in (first, second)]
    cross = matmul(bases[0].T, matmul(overlaps, bases[1]))
    angles = xp.minimum(linalg.angle_of(factorize.singular_values(cross)), np.pi / 2)
    ranks = xp.stack([basis.any(0).sum() for basis in bases])
    finite = xp.isfinite(first.sum() + second.sum() + overlaps.sum())
    return Angles(nan_unless(finite, angles), ranks, xp.maximum(ranks.sum() - room, 0))


def _require_summary(name: str, routing: object) -> None:
    if not isinstance(routing, Summary):
        raise ValueError(f"{name} must be a result of route, not {type(routing).__name__}")

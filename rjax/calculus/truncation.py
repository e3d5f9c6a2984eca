"""Truncation of a routing to the modes that keep the most of the end-to-end operator."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rjax.inputs.arguments import checked_ranks
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing, static
from rjax.routing.definition import route_rows
from rjax.routing.fitted_rows import checked_routing, frozen_options, refittable_scores
from rjax.routing.results import Routing, Summary
from rjax.routing.whitened import whiten_as
from rjax.solvers.causal import Sensitivity

_MOST_ENTRIES = 2**22  # subsets × modes, to enumerate
_ALTERNATIONS = 8


@pytree
class Truncation:
    """The modes that a truncation keeps, and its errors.

    Norms are of C̃_XH C̃_HY, with every mode counted, and not only those that were computed.

    Attributes:
        encoder, decoder: The modes to keep, chosen together, in rising order; −1 for bad input.
        error: The Frobenius norm of what they leave out.
        top_error: The same for keeping the strongest modes of each side.
        top_bound: σ_{k₁+1} τ₁ + σ₁ τ_{k₂+1}, which bounds that truncation in the operator norm.
        norm: The Frobenius norm of the whole.
        beyond: The norm of the part outside the routing's modes, which no choice among them keeps.
        paths: σRτ, from which the choice was made.
        exhaustive: Every choice was tried. If not, a better one may exist.
    """

    encoder: Int[Array, " kept1"]
    decoder: Int[Array, " kept2"]
    error: Float[Array, ""]
    top_error: Float[Array, ""]
    top_bound: Float[Array, ""]
    norm: Float[Array, ""]
    beyond: Float[Array, ""]
    paths: Float[Array, "k1 k2"]
    exhaustive: bool = static()

    __repr__ = showing("encoder", "decoder", "error", "top_error", "top_bound", "norm", "beyond")


def truncate(
    routing: Routing,
    x: ArrayLike,
    h: ArrayLike,
    y: Any,
    *,
    keep: int | tuple[int, int],
    mask: ArrayLike | None = None,
) -> Truncation:
    """Choose the encoder and decoder modes that together keep the most of the end-to-end operator.

    Args:
        routing: A result of `route`.
        x, h, y: The rows that it was fitted on, in their order. For a causal routing, `y` is its
            `downstream` or its `gradients`.
        keep: The number of modes to keep on each side, or (encoder, decoder).
        mask: That of the fit, which is remembered if it is not given.

    Returns:
        A `Truncation`: the `encoder` and `decoder` modes to keep, their `error`, and the
        `top_error` of keeping the strongest modes instead.

    Example:
        Y shares only the weaker encoder mode, so that is the one to keep.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> t = rjax.calculus.truncate(r, x, h, y, keep=1)
        >>> print(t.encoder, t.decoder, t.error < 0.2 < 0.9 < t.top_error)
        [1] [0] True
    """
    scores, rows = refittable_scores(checked_routing(routing), {"x": x, "h": h, "y": y}, mask)
    kept = checked_ranks(keep, "keep")
    if kept[0] > len(routing.sigma) or kept[1] > len(routing.tau):
        raise ValueError(f"keep is {kept}, but the routing has {routing.R.shape} modes")
    options = frozen_options(routing)
    inputs, hidden = (whiten_as(rows, options, role).z for role in "xh")
    if routing.kind == "causal":
        total = _causal_mass(inputs, hidden, rows.views["h"], rows.views["y"], rows.all_shares())
    else:
        total = _mass(inputs, hidden, whiten_as(rows, options, "y").z)
    longer = routing
    if kept[0] == len(routing.sigma) or kept[1] == len(routing.tau):
        longer = route_rows(rows, options, (kept[0] + 1, kept[1] + 1))
    following = [longer.sigma[kept[0]], longer.tau[kept[1]]]
    return _truncate(routing.summary, total, following, scores.w, kept)


@compiled()
def _mass(x: Array, h: Array, y: Array) -> Array:
    return xp.sum(matmul(matmul(x.T, h), matmul(h.T, y)) ** 2)


@compiled()
def _causal_mass(x: Array, h: Array, states: Array, gradients: Array, shares: Array) -> Array:
    """Here H G^½ stands for the whitened Y."""
    own = Sensitivity.of_rows(states.astype(shares.dtype), gradients, shares, None, shares)
    return xp.trace(own.between(matmul(matmul(x.T, h), matmul(h.T, own.states))))  # pyright: ignore[reportArgumentType]


@jax.jit(static_argnums=4)
def _truncate(
    routing: Summary, total: Array, following: list[Array], scores: Array, kept: tuple[int, int]
) -> Truncation:
    paths = routing.sigma[:, None] * routing.R * routing.tau
    mass = paths**2
    rows, columns, exhaustive = best_block(lax.stop_gradient(mass), kept)
    beyond = jnp.maximum(total - mass.sum(), 0)

    def error(rows: Array | slice, columns: Array | slice) -> Array:
        inside = jnp.zeros(mass.shape[0], bool).at[rows].set(True)[:, None]
        inside &= jnp.zeros(mass.shape[1], bool).at[columns].set(True)
        return linalg.safe_sqrt(beyond + jnp.where(inside, 0, mass).sum())

    norms = (
        error(rows, columns),
        error(slice(kept[0]), slice(kept[1])),
        following[0] * routing.tau[0] + routing.sigma[0] * following[1],
        linalg.safe_sqrt(total),
        linalg.safe_sqrt(beyond),
        paths,
    )
    valid = jnp.isfinite(scores).all()
    rows, columns = (jnp.where(valid, modes, -1) for modes in (rows, columns))
    return Truncation(rows, columns, *nan_unless(valid, norms), exhaustive)


def best_block(mass: Array, kept: tuple[int, int]) -> tuple[Array, Array, bool]:
    """Return the rows and columns of the heaviest block, and whether every choice was tried."""
    choices = [math.comb(*pair) for pair in zip(mass.shape, kept, strict=True)]
    if choices[1] < choices[0]:
        columns, rows, exhaustive = best_block(mass.T, (kept[1], kept[0]))
        return rows, columns, exhaustive

    def best(matrix: Array, chosen: Array, count: int) -> tuple[Array, Array]:
        """Return the best columns for each set of rows, and the sum of that block."""
        members = jax.nn.one_hot(chosen, len(matrix), dtype=mass.dtype).sum(1)
        values, places = lax.top_k(matmul(members, matrix), count)
        return places, values.sum(1)

    exhaustive = choices[0] * max(mass.shape) <= _MOST_ENTRIES
    if exhaustive:
        rows = jnp.asarray(np.array(list(itertools.combinations(range(len(mass)), kept[0]))))
    else:
        # From the strongest modes, and from the best rows for each column; no step loses mass.
        starts = jnp.vstack([jnp.arange(kept[0]), lax.top_k(mass.T, kept[0])[1]]).astype(jnp.int32)
        rows = lax.fori_loop(
            0,
            _ALTERNATIONS,
            lambda _, r: best(mass.T, best(mass, r, kept[1])[0], kept[0])[0],
            starts,
        )
    columns, sums = best(mass, rows, kept[1])
    return jnp.sort(rows[sums.argmax()]), jnp.sort(columns[sums.argmax()]), exhaustive

"""A routing beside rows: checks that they belong together, and the scores that result."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.rows import as_view
from rjax.kernels.sample import Sample
from rjax.numerics.checks import Valid, evaluate_now, require
from rjax.numerics.control import nan_unless
from rjax.numerics.linalg import matmul
from rjax.routing.covariates import checked_covariates, regress_out
from rjax.routing.fingerprint import fingerprint, matches
from rjax.routing.problem import aligned_views
from rjax.routing.results import Provenance, Routing, Scores
from rjax.routing.weights import checked_weights, normalize, row_shares

_STRENGTH_TOLERANCE = 0.01


class Centered(NamedTuple):
    """Scores less their mean and their fit to the covariates. A view not given has no columns."""

    u: Array
    w: Array
    w_tilde: Array
    v: Array


def checked_routing(routing: Any, name: str = "routing") -> Routing:
    if not isinstance(routing, Routing):
        hint = "; pass its .routing" if hasattr(routing, "routing") else ""
        raise ValueError(f"{name} must be one result of route, not {type(routing).__name__}{hint}")
    if routing.sigma.ndim != 1:
        raise ValueError(f"{name} must be one result of route, not a batch; vmap over it")
    return routing


def fitted_provenance(routing: Any) -> Provenance:
    """That of a routing whose rows can be known again, which a stream's cannot."""
    before = checked_routing(routing).provenance
    if before.streamed is not None:
        raise ValueError(
            "this needs the rows that the routing was fitted on, and a stream does not keep them; "
            "use route on rows that fit in memory, such as those of stream.sample"
        )
    return before


def require_fitted(routing: Routing, h: ArrayLike) -> Valid:
    """`h` must be the rows that the routing was fitted on, in their order."""
    before = fitted_provenance(routing)
    if (count := len(as_view("h", h))) != before.rows:
        raise ValueError(f"h must be the {before.rows} fitted rows, not {count} rows")
    same, valid = _is_fitted_h(routing, h)
    return valid & require(same, "h is not the rows that the routing was fitted on, in their order")


def fitted_scores(
    routing: Routing, x: ArrayLike, h: ArrayLike, y: ArrayLike
) -> tuple[Centered, Array]:
    """The centred scores of the fitted rows, given the covariates, and the rows' shares."""
    views = aligned_views({"x": x, "h": h, "y": y})
    before = checked_routing(routing).provenance
    valid = require_fitted(routing, h)
    shares = row_shares(before.weights, before.rows, routing.sigma.dtype)
    scores = _centered(routing.scores(**views), before.covariates, shares)
    for name, *pair in (
        ("x", scores.u, scores.w, routing.sigma),
        ("y", scores.v, scores.w_tilde, routing.tau),
    ):
        message = f"{name} is not the rows that the routing was fitted on, in their order"
        valid &= require(evaluate_now(_agree, (*pair, shares, routing.converged)), message)
    return nan_unless(valid, scores), shares


def any_scores(
    routing: Routing, weights: ArrayLike | None, covariates: Any = None, **given: ArrayLike
) -> tuple[Centered, Array, Array | None]:
    """As `fitted_scores`, for any rows, and then the columns of their covariates.

    The fitted rows keep their weights and covariates.
    """
    views = aligned_views(given)
    rows, dtype = len(next(iter(views.values()))), checked_routing(routing).sigma.dtype
    before = routing.provenance
    weights, valid = checked_weights(weights, rows, dtype)
    if weights is None and before.weights is not None and rows == before.rows:
        if "h" not in views:
            raise ValueError("routing was fitted with weights; pass those of these rows, or ones")
        weights = jnp.where(_is_fitted_h(routing, views["h"])[0], before.weights, 1)
    columns, finite = checked_covariates(covariates, rows, dtype)
    if columns is None and before.covariates is not None:
        if rows != before.rows:
            raise ValueError(f"routing was fitted with covariates; pass those of these {rows} rows")
        valid &= "h" not in views or require_fitted(routing, views["h"])
        columns = before.covariates
    shares = row_shares(weights, rows, dtype)
    scores = _centered(routing.scores(**views), columns, shares)
    return nan_unless(valid & finite, scores), shares, columns


def _is_fitted_h(routing: Routing, h: ArrayLike) -> tuple[Array, Valid]:
    rows, valid = routing.kernels["h"].accept("h", h)
    before = routing.provenance
    return evaluate_now(_is_fitted, (rows, before.weights, before.fingerprint)), valid


@jax.jit
def _is_fitted(given: tuple[Array, Array | None, Array]) -> Array:
    rows, weights, expected = given
    sample = Sample(rows, normalize(weights, expected.dtype), expected.dtype)
    return matches(expected, fingerprint(sample))


@jax.jit
def _centered(scores: Scores, covariates: Array | None, shares: Array) -> Centered:
    parts = [shares[:, None][:, :0] if part is None else part for part in vars(scores).values()]
    centered = Centered(*(part - matmul(shares, part) for part in parts))
    return regress_out(centered, covariates, shares)


@jax.jit
def _agree(given: tuple[Array, ...]) -> Array:
    outer, inner, strengths, shares, converged = given
    error = jnp.abs(matmul(shares, outer * inner) - strengths)
    return ~converged | (error.max() < _STRENGTH_TOLERANCE)

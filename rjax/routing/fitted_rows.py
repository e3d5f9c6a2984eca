"""A routing beside rows: checks that they belong together, and the scores that result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import require
from rjax.inputs.rows import Rows, checked_rows
from rjax.kernels.base import BaseKernel
from rjax.numerics.backend import compiled, eager, evaluate_now, is_traced, nan_unless, xp
from rjax.numerics.linalg import matmul
from rjax.numerics.sharding import find_split
from rjax.routing.covariates import regress_out
from rjax.routing.definition import fingerprint
from rjax.routing.options import NoRidge, Nystrom, Options
from rjax.routing.results import CCA, Provenance, Routing, Scores

_STRENGTH_TOLERANCE = 0.01
# Not a hash of the bits: recomputing activations in another program changes their last digits.
_FINGERPRINT_TOLERANCE = 1e-4


class CenteredScores(NamedTuple):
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
    """Return the routing's provenance, or raise if it came from a stream."""
    before = checked_routing(routing).provenance
    if before.streamed is not None:
        raise ValueError(
            "this needs the rows that the routing was fitted on, and a stream does not keep them; "
            "use route on rows that fit in memory, such as those of stream.sample"
        )
    return before


def new_rows(result: Routing | CCA, views: Mapping[str, Any], **given: Any) -> Rows:
    """`checked_rows` for scoring, measured as the result's own were."""
    kernels = [result.kernels[name] for name in views]
    expected = {name: kernel.expected() for name, kernel in zip(views, kernels, strict=True)}
    return checked_rows(views, expected, dtype=np.dtype(kernels[0].dtype), to_fit=False, **given)


def fitted_rows(routing: Routing, groups: Any = None, **views: Any) -> Rows:
    """Views with the weights and covariates of the fit. `h` must be the fitted rows, in order."""
    before, rows = fitted_provenance(routing), new_rows(routing, views, groups=groups)
    if len(rows) != before.rows:
        raise ValueError(f"h must be the {before.rows} fitted rows, not {len(rows)} rows")
    message = "h is not the rows that the routing was fitted on, in their order"
    valid = rows.valid & require(_is_fitted(routing, rows), message)
    return _weighted_as(before, rows).but(covariates=before.covariates, valid=valid)


def fitted_scores(
    routing: Routing, x: ArrayLike, h: ArrayLike, y: ArrayLike, groups: Any = None
) -> tuple[CenteredScores, Rows]:
    """The centred scores of the fitted rows, given the covariates; and those rows."""
    rows = fitted_rows(routing, groups, x=x, h=h, y=y)
    scores, valid = centered_scores(routing, rows), rows.valid
    for name, *pair in (
        ("x", scores.u, scores.w, routing.sigma),
        ("y", scores.v, scores.w_tilde, routing.tau),
    ):
        message = f"{name} is not the rows that the routing was fitted on, in their order"
        given = *pair, rows.all_shares(), routing.converged
        valid &= require(evaluate_now(_agree, given), message)
    return nan_unless(valid, scores), rows.but(valid=valid)


def any_scores(
    routing: Routing, weights: ArrayLike | None, covariates: Any = None, **views: ArrayLike
) -> tuple[CenteredScores, Rows]:
    """As `fitted_scores`, for any rows. The fitted rows keep their weights and covariates."""
    rows = new_rows(checked_routing(routing), views, weights=weights, covariates=covariates)
    before = routing.provenance
    if weights is None and before.weights is not None and len(rows) == before.rows:
        if "h" not in views:
            raise ValueError("routing was fitted with weights; pass those of these rows, or ones")
        rows = rows.but(weights=xp.where(_is_fitted(routing, rows), before.weights, 1))
    if covariates is None and before.covariates is not None:
        if len(rows) != before.rows:
            raise ValueError(
                f"routing was fitted with covariates; pass those of these {len(rows)} rows"
            )
        valid = "h" not in views or fitted_rows(routing, h=views["h"]).valid
        rows = rows.but(covariates=before.covariates, valid=rows.valid & valid)
    return centered_scores(routing, rows), rows


@eager
def centered_scores(routing: Routing, rows: Rows) -> CenteredScores:
    return _centered(routing.scores_of(rows.views, rows.valid), rows.covariates, rows.all_shares())


def frozen_options(routing: Routing) -> Options:
    """The fitted kernels, the λ and the form of each view, to be held fixed on any rows."""
    ridges, given = {}, routing.provenance.options
    for role in "xhy":
        view = getattr(routing, role)
        if view.form != "features":
            # A constant view has λ = 0 under any kernel, and any other λ gives the same.
            ridges[role] = evaluate_now(_or_one, view.ridge)
        else:
            is_zero = not is_traced(view.ridge) and float(view.ridge) == 0
            ridges[role] = NoRidge() if is_zero else view.ridge
    method = routing.method
    if isinstance(method, Nystrom):
        # A coefficient for each landmark, or for each finite feature, which then stays exact.
        counts = [len(routing.readouts[name].coefficients) for name in ("u", "w", "v")]
        method = Nystrom([max(2, count) for count in counts])
    kernels: dict[str, BaseKernel] = dict(routing.kernels)
    return given.but(kernels=kernels, ridges=ridges, method=method)


@compiled()
def _or_one(ridge: Array) -> Array:
    return xp.where(ridge == 0, 1, ridge)


def _weighted_as(before: Provenance, rows: Rows) -> Rows:
    split = find_split((rows.views, before.weights, before.covariates))
    return rows.but(weights=before.weights, split=split)


def _is_fitted(routing: Routing, rows: Rows) -> Array:
    before = routing.provenance
    hidden = _weighted_as(before, rows.only(h="h")).but(covariates=None, valid=True)
    return evaluate_now(_has_fingerprint, (hidden, before.fingerprint))


@compiled()
def _has_fingerprint(given: tuple[Rows, Array]) -> Array:
    rows, expected = given
    allowed = _FINGERPRINT_TOLERANCE * (expected[-1] + xp.abs(expected))
    return xp.all(xp.abs(expected - fingerprint(rows)) <= allowed)


@compiled()
def _centered(scores: Scores, covariates: Array | None, shares: Array) -> CenteredScores:
    parts = [shares[:, None][:, :0] if part is None else part for part in vars(scores).values()]
    centered = CenteredScores(*(part - matmul(shares, part) for part in parts))
    return regress_out(centered, covariates, shares)


@compiled()
def _agree(given: tuple[Array, ...]) -> Array:
    outer, inner, strengths, shares, converged = given
    error = xp.abs(matmul(shares, outer * inner) - strengths)
    return ~converged | (error.max() < _STRENGTH_TOLERANCE)

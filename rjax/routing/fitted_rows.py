"""A routing beside rows: checks that they belong together, and the scores that result."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.inputs.arguments import require
from rjax.inputs.rows import Rows
from rjax.inputs.sequences import Layout
from rjax.kernels.base import BaseKernel
from rjax.numerics.backend import compiled, eager, evaluate_now, is_traced, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.sharding import find_split
from rjax.routing.covariates import regress_out
from rjax.routing.definition import fingerprint
from rjax.routing.gradients import with_decoder
from rjax.routing.options import NoRidge, Nystrom, Options
from rjax.routing.results import CCA, Provenance, Routing, Scores, new_rows
from rjax.sites.downstream import linearized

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


def checked_fit(fit: Any) -> Routing | CCA:
    """One result of `route` or of `cca`."""
    if not isinstance(fit, CCA):
        return checked_routing(fit)
    if fit.correlations.ndim != 1:
        raise ValueError("routing must be one result of cca, not a batch; vmap over it")
    return fit


def views_for(fit: Routing | CCA, x: Any, h: Any, y: Any) -> dict[str, Any]:
    """The views by their roles in this fit, of which a `cca` has two."""
    if isinstance(checked_fit(fit), CCA) != (y is None) and getattr(fit, "kind", "") != "causal":
        raise ValueError("a result of route goes with three views, and one of cca with two")
    return {"a": x, "b": h} if isinstance(fit, CCA) else {"x": x, "h": h, "y": y}


def fitted_provenance(fit: Routing | CCA) -> Provenance:
    """Return the fit's provenance, or raise if it kept nothing of its rows."""
    before = fit.provenance
    if before is None:
        raise ValueError("this result was saved without what knows its rows again; call cca anew")
    if before.streamed is not None:
        raise ValueError(
            "this needs the rows that the routing was fitted on, and a stream does not keep them; "
            "use route on rows that fit in memory, such as those of stream.sample"
        )
    return before


def fitted_rows(
    fit: Routing | CCA, views: Mapping[str, Any], mask: Any = None, groups: Any = None
) -> Rows:
    """Views with the mask, weights and covariates of the fit. H must be the fitted rows."""
    before, inner = fitted_provenance(fit), _inner(fit)
    shape = np.shape(views[inner])
    if before.layout is not None and _starts_like(shape, before.layout):
        mask = before.layout if mask is None or is_traced(mask) else mask
    elif mask is None and before.rows in (shape[0], math.prod(shape[:-1])):
        mask = Layout(None, None, (before.rows,), before.rows)
    whole = before.layout is not None and before.layout.count == before.layout.size
    rows = new_rows(fit, views, mask=mask, groups=groups, keep_padding=whole)
    if len(rows) != before.rows:
        raise ValueError(f"{inner} must be the {before.rows} fitted rows, not {len(rows)} rows")
    message = f"{inner} is not the rows that the routing was fitted on, in their order"
    valid = rows.valid & require(_is_fitted(fit, rows), message)
    return _weighted_as(before, rows).but(covariates=before.covariates, valid=valid)


def fitted_scores(
    fit: Routing | CCA, views: Mapping[str, Any], mask: Any = None, groups: Any = None
) -> tuple[CenteredScores, Rows]:
    """The centred scores of the fitted rows, given the covariates; and those rows."""
    rows = fitted_rows(fit, views, mask, groups)
    scores, valid = centered_scores(fit, rows), rows.valid
    sides = zip((scores.u, scores.v), (scores.w, scores.w_tilde), strengths_of(fit), strict=True)
    for name, pair in zip("xy" if isinstance(fit, Routing) else "a", sides, strict=False):
        message = f"{name} is not the rows that the routing was fitted on, in their order"
        given = *pair, rows.all_shares(), fit.converged
        valid &= require(evaluate_now(_agree, given), message)
    return nan_unless(valid, scores), rows.but(valid=valid)


def refittable_scores(
    fit: Routing | CCA, views: Mapping[str, Any], mask: Any = None, groups: Any = None
) -> tuple[CenteredScores, Rows]:
    """`fitted_scores`, where the y of a causal routing is its `downstream` or its `gradients`."""
    if not isinstance(fit, Routing) or fit.kind != "causal":
        return fitted_scores(fit, views, mask, groups)
    scores, rows = fitted_scores(fit, {"x": views["x"], "h": views["h"]}, mask, groups)
    options = fit.provenance.options
    is_function = getattr(options.kernels["y"], "metric", None) is not None
    message = (
        "routing is causal, so in the place of y it needs the "
        f"{'downstream' if is_function else 'gradients'} that it was fitted with"
    )
    require(callable(views["y"]) == is_function, message)
    try:
        given = linearized(views["y"], views["h"]) if is_function else views["y"]
        rows = with_decoder(rows, views["h"], given, options)[0]
    except ValueError as error:
        raise ValueError(f"{message}: {error}") from error
    given = rows.views["h"], rows.views["y"], scores.w_tilde, rows.all_shares(), fit.tau
    valid = rows.valid & require(evaluate_now(_gives_tau, given), message)
    return nan_unless(valid, scores), rows.but(valid=valid)


def any_scores(
    fit: Routing | CCA, views: Mapping[str, Any], mask: Any, weights: Any, covariates: Any
) -> tuple[CenteredScores, Rows]:
    """As `fitted_scores`, for any rows. The fitted rows keep their mask, weights and covariates."""
    before, has_inner = fit.provenance, _inner(fit) in views
    given = {"weights": weights, "covariates": covariates}
    if before is not None and before.layout is not None and mask is None:
        mask = _fitted_layout(fit, views, before.layout)
    rows = new_rows(fit, views, mask=mask, **given)
    if before is None:
        return centered_scores(fit, rows), rows
    if weights is None and before.weights is not None and len(rows) == before.rows:
        if not has_inner and before.layout is None:
            raise ValueError("routing was fitted with weights; pass those of these rows, or ones")
        own = 1 if rows.weights is None else rows.weights
        is_fitted = _is_fitted(fit, rows) if has_inner else mask is before.layout
        rows = rows.but(weights=xp.where(is_fitted, before.weights, own))
    if covariates is None and before.covariates is not None:
        remedy = f"routing was fitted with covariates; pass those of these {len(rows)} rows"
        valid = require(len(rows) == before.rows, remedy)
        rows = rows.but(covariates=before.covariates)
        valid &= require(_is_fitted(fit, rows), remedy)
        rows = rows.but(valid=rows.valid & valid)
    return centered_scores(fit, rows), rows


def strengths_of(fit: Routing | CCA) -> tuple[Array, Array]:
    """σ and τ. A `cca` is an encoder, with no decoder."""
    if isinstance(fit, Routing):
        return fit.sigma, fit.tau
    return fit.correlations, xp.zeros(0, fit.correlations.dtype)


def raw_scores(fit: Routing | CCA, rows: Rows) -> Scores:
    if isinstance(fit, Routing):
        return fit.scores_of(rows.views, rows.valid)
    u, w = (
        fit.readouts[n].score(rows.views[n], rows.valid) if n in rows.views else None for n in "ab"
    )
    return Scores(u, w)


@eager
def centered_scores(fit: Routing | CCA, rows: Rows) -> CenteredScores:
    return _centered(raw_scores(fit, rows), rows.covariates, rows.all_shares())


def frozen_options(routing: Routing | CCA) -> Options:
    """The fitted kernels, the λ and the form of each view, to be held fixed on any rows."""
    ridges, given = {}, fitted_provenance(routing).options
    for role in routing.kernels:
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
        names = "uwv" if isinstance(routing, Routing) else "ab"
        counts = [len(routing.readouts[name].coefficients) for name in names]
        method = Nystrom([max(2, count) for count in counts])
    kernels: dict[str, BaseKernel] = dict(routing.kernels)
    return given.but(kernels=kernels, ridges=ridges, method=method)


@compiled()
def _or_one(ridge: Array) -> Array:
    return xp.where(ridge == 0, 1, ridge)


def _weighted_as(before: Provenance, rows: Rows) -> Rows:
    split = find_split((rows.views, before.weights, before.covariates))
    return rows.but(weights=before.weights, split=split)


def _inner(fit: Routing | CCA) -> str:
    return "h" if isinstance(fit, Routing) else "b"


def _starts_like(shape: tuple[int, ...], layout: Layout) -> bool:
    return shape[: len(layout.shape)] == layout.shape or shape[:1] == (layout.size,)


def _fitted_layout(fit: Routing | CCA, views: Mapping[str, Any], layout: Layout) -> Layout | None:
    """The layout of the fit, if these are its rows; None if they are others."""
    if not all(_starts_like(np.shape(view), layout) for view in views.values()):
        return None
    same = _is_fitted(fit, new_rows(fit, views, mask=layout))
    if is_traced(same):
        raise ValueError("routing was fitted with padding, so traced rows need their mask=")
    return layout if same else None


def _is_fitted(fit: Routing | CCA, rows: Rows) -> Array:
    """Whether H is the fitted rows, in order; or without H, whether the other views are."""
    before, inner = fitted_provenance(fit), _inner(fit)
    marks = {inner: before.fingerprint} if inner in rows.views else before.outer_fingerprints
    weighted = _weighted_as(before, rows).but(covariates=None, valid=True)
    given = [(weighted.only(h=name), marks[name]) for name in rows.views if name in marks]
    return evaluate_now(_have_fingerprints, given) if given else xp.asarray(True)


@compiled()
def _have_fingerprints(given: list[tuple[Rows, Array]]) -> Array:
    def matches(rows: Rows, expected: Array) -> Array:
        allowed = _FINGERPRINT_TOLERANCE * (expected[-1] + xp.abs(expected))
        return xp.all(xp.abs(expected - fingerprint(rows)) <= allowed)

    return xp.stack([matches(*each) for each in given]).all()


@compiled()
def _centered(scores: Scores, covariates: Array | None, shares: Array) -> CenteredScores:
    parts = [shares[:, None][:, :0] if part is None else part for part in vars(scores).values()]
    centered = CenteredScores(*(part - matmul(shares, part) for part in parts))
    return regress_out(centered, covariates, shares)


@compiled()
def _agree(given: tuple[Array, ...]) -> Array:
    outer, inner, strengths, shares, converged = given
    error = xp.abs(matmul(shares, outer * inner) - strengths)
    return ~converged | (error.max() < _STRENGTH_TOLERANCE * xp.maximum(strengths[0], 1))


@compiled()
def _gives_tau(given: tuple[Array, ...]) -> Array:
    states, gradients, modes, shares, tau = given
    patterns = matmul((states - matmul(shares, states)).T * shares, modes)
    moves = matmul(gradients.reshape(len(states), -1, len(patterns)), patterns)
    found = xp.sqrt(matmul(shares, xp.sum(moves**2, 1)))
    return xp.abs(found - tau).max() <= _STRENGTH_TOLERANCE * tau[0]

"""`evaluate` and `validate`: the evidence for each mode, on rows that the routing has not seen."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, checked_ranks, require_count, seed_from
from rjax.inputs.rows import Rows
from rjax.numerics import linalg, random
from rjax.numerics.backend import compiled, eager, opaque, xp
from rjax.numerics.derivatives import nan_unless, stop_gradient
from rjax.numerics.linalg import column_dots, matmul
from rjax.numerics.sharding import gathered
from rjax.routing.covariates import covariate_basis
from rjax.routing.definition import cca_rows, route_rows, with_padding
from rjax.routing.diagnostics import announced
from rjax.routing.fitted_rows import raw_scores, strengths_of, views_for
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.routing.results import CCA, Routing, new_rows
from rjax.stats import nulls
from rjax.stats.dependence import dependence_in
from rjax.stats.evidence import Evaluation, PairEvaluation, PairValidation, Validation
from rjax.stats.splits import FEWEST_GROUPS, Design, Split, by_shifts, design_for, hold_out

PERMUTATIONS = 999
# A shift cuts each sequence against two others, which leaves a product ⅔ of its variance.
_MISALIGNED = 2 / 3


@eager
def evaluate(
    routing: Routing | CCA,
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike | None = None,
    *,
    groups: Any = None,
    shifts: bool = False,
    permutations: int = PERMUTATIONS,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Any:
    """Correlations of a routing's modes on new rows, and their p-values.

    Args:
        routing: The result of `route` or of `cca`, on other rows than these.
        x, h, y: The new rows, shaped as for `route`; for a `cca`, its two views.
        groups: A label for each row or sequence, where rows of one group depend on each other.
            Whole groups are permuted, so what rows share only by position is not significant.
            None is the sequences. Among flat rows it looks for alike neighbours and for repeats.
        shifts: The rows are one series, in order: shift them circularly instead of permuting.
        permutations: The number of draws. No p-value is below 1 / (permutations + 1).
        mask: As for `route`.
        weights: They weight the correlations; for the test, each row is one observation.
        covariates: Those of the new rows, as for `route`. They are regressed out of the scores.
        key: Chooses the draws. None is a fixed key.

    Returns:
        An `Evaluation`: each pair of modes' correlation, and its p-value. For a `cca`, a
        `PairEvaluation`, with `correlations` and `p_values`.

    Example:
        >>> import numpy as np, rjax
        >>> x, new = np.random.default_rng(0).normal(size=(2, 200))
        >>> r = rjax.route(x, x**2, x, k=1)
        >>> print(rjax.evaluate(r, new, new**2, new).p_encoder)
        [0.001]
    """
    given = {"mask": mask, "weights": weights, "covariates": covariates, "groups": groups}
    rows = new_rows(routing, views_for(routing, x, h, y), **given)
    require_covariates(routing, covariates)
    shifts = by_shifts(rows, groups, shifts, FEWEST_GROUPS // 2)
    design = design_for(rows.groups, shifts, dependence_in(rows, shifts))
    return evidence_on(routing, rows, design, seed_from(key), permutations)


@eager
def validate(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike | None = None,
    *,
    groups: Any = None,
    shifts: bool = False,
    held_out: float = 0.5,
    permutations: int = PERMUTATIONS,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Any:
    """`route` on one part of the rows, or `cca` for two views; and `evaluate` on the rest.

    Independent rows are split at random, groups are kept whole, and a series is cut in two. Rows
    that turn out to be like their neighbours are split by stretches, and repeats stay on one side.

    Args:
        x, h, y: Views, as for `route`. Without `y`, the two views of `cca`.
        groups, shifts, permutations: As for `evaluate`. `groups` sets the sizes of the parts, so
            under `jit` it must be concrete.
        held_out: The share of the rows to test on.
        k, kernel, ridge, method, mask, weights, covariates: As for `route`.
        key: Chooses the split, the landmarks and the draws. None is a fixed key.

    Returns:
        A `Validation`: the held-out correlations and p-values, and the `routing` that they test.
        For two views, a `PairValidation`, with `correlations`, `p_values` and the `cca`.

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 400))
        >>> v = rjax.validate(x, x**2, noise, k=1)
        >>> print(v.p_encoder < 0.05, v.p_decoder < 0.05)
        [ True] [False]
    """
    views = {"a": x, "b": h} if y is None else {"x": x, "h": h, "y": y}
    ranks = require_count("k", k) if y is None else checked_ranks(k)
    options = checked_options(kernel, ridge, method, key, list(views))
    require_count("permutations", permutations)
    rows = options.read(views, mask=mask, weights=weights, covariates=covariates, groups=groups)
    shifts = by_shifts(rows, groups, shifts)
    split, fitted, tested = hold_out(rows, options.seed, shifts, held_out)
    solve: Any = cca_rows if y is None else route_rows
    fit = announced(solve(fitted, options.but(seed=split.fit_seed), ranks))
    found = evidence_on(fit, tested, split.design, split.test_seed, permutations)
    return validation(found, fit, split, rows, weights is not None or mask is not None)


def validation(found: Any, fit: Any, split: Split, rows: Rows, is_weighted: bool) -> Any:
    """The result for a fit to one part of these `rows`."""
    if not is_weighted:  # tracing adds weights, but a result has one structure however it ran
        fit = dataclasses.replace(fit, provenance=dataclasses.replace(fit.provenance, weights=None))
    fit = with_padding(fit, rows.padding)
    kind = PairValidation if isinstance(fit, CCA) else Validation
    return kind(*vars(found).values(), fit, xp.asarray(split.fitted), xp.asarray(split.tested))  # pyright: ignore


def require_covariates(fit: Routing | CCA, covariates: Any) -> None:
    if covariates is None and getattr(fit.provenance, "covariates", None) is not None:
        raise ValueError("routing was fitted with covariates; pass those of the new rows")


@eager
def evidence_on(
    fit: Routing | CCA, rows: Rows, design: Design, seed: Any, permutations: int = PERMUTATIONS
) -> Any:
    """`evaluate` for rows that are already checked."""
    found = raw_scores(fit, rows)
    # A permutation pairs rows of different devices, so each gets all the scores.
    scores = gathered({n: found.u[:, :0] if s is None else s for n, s in vars(found).items()})  # pyright: ignore
    weights, covariates = gathered((rows.weights, rows.covariates))
    scored = Rows(
        scores, {}, weights, covariates, rows.groups, rows.valid, rows.dtype, rows.group_count
    )
    draws = require_count("permutations", permutations)
    tested = evidence_in_scores(scored, strengths_of(fit), design, seed, draws)
    if isinstance(fit, Routing):
        return tested
    own = tested.encoder, tested.p_encoder, tested.testable_encoder
    return PairEvaluation(*own, tested.serial, tested.repeats)


@compiled(4)
def evidence_in_scores(
    scored: Rows, strengths: tuple[Array, Array], design: Design, seed: Array, permutations: int
) -> Evaluation:
    """The evidence in rows whose views are the scores u, w, w_tilde and v."""
    u, w, w_tilde, v = (scored.views[name] for name in ("u", "w", "w_tilde", "v"))
    fitted, share, groups = xp.concatenate(strengths), scored.all_shares(), scored.groups
    share = opaque(share) if scored.weights is None else share

    def standardized(share: Array) -> tuple[Array, ...]:
        basis = u[:, :0] if scored.covariates is None else covariate_basis(scored.covariates, share)
        both, varies = _standardize(xp.hstack([u, v, w, w_tilde]), share, basis, xp.tile(fitted, 2))
        outer, inner = xp.split(both, 2, 1)
        return share[:, None] * outer, inner, varies.reshape(2, -1).all(0), share > 0, basis

    outer, inner, varies, live, basis = standardized(share)
    correlations = xp.clip(column_dots(outer, inner), -1, 1)
    if design.counted is not None:
        once = xp.where(design.counted, share, 0)
        outer, inner, _, live, basis = standardized(stop_gradient(once / once.sum()))

    order_seed, seed = random.split(seed)
    # Residuals fill fewer dimensions than their permutations, and so correlate more by chance.
    room = linalg.safe_sqrt(1 - basis.any(0).sum(dtype=u.dtype) / live.sum(dtype=u.dtype))

    def p_values_by(shifts: bool) -> Array:
        if shifts:
            order = xp.arange(len(u)) if groups is None else xp.argsort(groups, stable=True)
            null = nulls.by_shifts(order, live)
        elif groups is None:
            null = nulls.by_rows(live, order_seed)
        else:
            null = nulls.by_groups(groups, scored.group_count, live)
        seeds, in_sequences = random.split(seed, permutations), design.serial | (groups is not None)
        # It scales r / √(1 − r²), not r, or no correlation could stand out among a few classes.
        shrunk = xp.sqrt(_MISALIGNED / (1 - (1 - _MISALIGNED) * column_dots(outer, inner) ** 2))
        factor = room * xp.where(in_sequences & shifts, shrunk, 1).astype(room.dtype)
        return nulls.p_values(*stop_gradient((outer, inner, factor)), null, seeds)

    if design.shifts is None:
        p_values = xp.where(design.serial, p_values_by(True), p_values_by(False))
    else:
        p_values = p_values_by(design.shifts)
    return evidence(correlations, p_values, varies, strengths, design, scored.valid)


def evidence(
    correlations: Array,
    p_values: Array,
    varies: Array,
    strengths: tuple[Array, Array],
    design: Design,
    valid: Valid,
) -> Evaluation:
    """The result, from the figures of the encoder's modes followed by the decoder's."""
    testable, absent, count = varies & valid, xp.concatenate(strengths) == 0, len(strengths[0])

    def report(part: slice) -> tuple[Array, Array, Array]:
        tested, empty = testable[part], absent[part]
        missing = xp.where(empty, 0, np.nan).astype(correlations.dtype)
        running = linalg.running_max(xp.where(tested, p_values[part], 0))
        correlation = xp.where(tested, correlations[part], missing)
        return correlation, xp.where(tested, running, missing + 1), tested

    sides = zip(report(slice(count)), report(slice(count, None)), strict=True)
    fields = [each for pair in sides for each in pair]
    result = Evaluation(
        *fields, serial=xp.asarray(design.serial), repeats=xp.asarray(design.repeats)
    )
    return nan_unless(valid & xp.isfinite(correlations).all(), result)


def is_testable(deviations: Array, strengths: Array) -> Array:
    """Which scores vary beyond rounding. On the fitted rows, each deviation was at least σ."""
    return deviations > math.sqrt(linalg.epsilon(deviations.dtype)) * strengths


def _standardize(scores: Array, share: Array, basis: Array, fitted: Array) -> tuple[Array, Array]:
    """Z-scores, and which columns vary."""
    scores = scores - stop_gradient(scores[xp.argmax(share)])
    centered = scores - matmul(share, scores)
    centered = centered - matmul(basis, matmul(basis.T * share, centered))
    deviation = linalg.safe_sqrt(matmul(share, centered**2))
    return centered * linalg.safe_reciprocal(deviation), is_testable(deviation, fitted)

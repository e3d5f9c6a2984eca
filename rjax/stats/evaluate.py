"""`evaluate` and `validate`: the evidence for each mode, on rows that the routing has not seen."""

import math
from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from rjax.inputs.arguments import Valid, checked_ranks, require_count, seed_from
from rjax.inputs.rows import Rows
from rjax.numerics import linalg, random
from rjax.numerics.backend import compiled, eager, nan_unless, on_host, stop_gradient, xp
from rjax.numerics.linalg import column_dots, matmul
from rjax.numerics.pytree import pytree, showing
from rjax.numerics.sharding import gathered
from rjax.routing.covariates import covariate_basis
from rjax.routing.definition import route_rows
from rjax.routing.diagnostics import announced
from rjax.routing.fitted_rows import checked_routing, new_rows
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.routing.results import CCA, Routing, by_mode
from rjax.stats import nulls
from rjax.stats.splits import Split, hold_out

SIGNIFICANCE = 0.05
PERMUTATIONS = 999


@pytree
class Evaluation:
    """Held-out evidence for each mode.

    Attributes:
        encoder, decoder: The Pearson correlation of uⱼ with wⱼ, and of w̃ₖ with vₖ.
        p_encoder, p_decoder: One-sided permutation p-values. They never fall with the mode's
            number, so the significant modes are the first few.
        testable_encoder, testable_decoder: False for a mode that is constant on these rows, as
            under a delta kernel on unseen inputs; its correlation and p-value are NaN. Also False
            for a place above the rank, which has correlation 0 and p-value 1.
    """

    encoder: Float[Array, " k1"]
    decoder: Float[Array, " k2"]
    p_encoder: Float[Array, " k1"]
    p_decoder: Float[Array, " k2"]
    testable_encoder: Bool[Array, " k1"]
    testable_decoder: Bool[Array, " k2"]

    __repr__ = showing("encoder", "p_encoder", "decoder", "p_decoder")

    @eager
    def significant(self, *, level: float = SIGNIFICANCE) -> tuple[Array, Array]:
        """Which modes hold up.

        Args:
            level: The largest p-value that counts.

        Returns:
            A mask for the encoder's modes, and one for the decoder's.
        """
        return xp.asarray(self.p_encoder) <= level, xp.asarray(self.p_decoder) <= level

    def table(self) -> list[dict[str, Any]]:
        """The evidence as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, with `encoder`, `p_encoder`, `decoder` and `p_decoder`.
        """
        names = "encoder", "p_encoder", "decoder", "p_decoder"
        return by_mode({name: getattr(self, name) for name in names})


@pytree
class Validation(Evaluation):
    """An `Evaluation`, with the routing that was tested and the positions of each part's rows."""

    routing: Routing
    fitted_rows: Int[Array, " fitted"]
    held_out_rows: Int[Array, " held_out"]

    __repr__ = Evaluation.__repr__

    def table(self) -> list[dict[str, Any]]:
        """The routing and its evidence as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, with the columns of `Summary.table` and `Evaluation.table`.
        """
        parts = zip(self.routing.table(), Evaluation.table(self), strict=True)
        return [fitted | held_out for fitted, held_out in parts]


@eager
def evaluate(
    routing: Routing,
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    groups: Any = None,
    shifts: bool = False,
    permutations: int = PERMUTATIONS,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Evaluation:
    """Correlations of a routing's modes on new rows, and their p-values.

    Args:
        routing: The result of `route`, on other rows than these.
        x, h, y: The new rows.
        groups: (N,) labels, where rows of one group (a sequence) depend on each other. Whole
            groups are then permuted, so what rows share only by position is not significant.
        shifts: The rows are one series, in order: shift them circularly instead of permuting.
        permutations: The number of draws. No p-value is below 1 / (permutations + 1).
        weights: (N,). They weight the correlations; for the test, each row is one observation.
        covariates: Those of the new rows, as for `route`. They are regressed out of the scores.
        key: Chooses the draws. None is a fixed key.

    Returns:
        An `Evaluation`: each pair of modes' correlation, and its p-value.

    Example:
        >>> import numpy as np, rjax
        >>> x, new = np.random.default_rng(0).normal(size=(2, 200))
        >>> r = rjax.route(x, x**2, x, k=1)
        >>> print(rjax.evaluate(r, new, new**2, new).p_encoder)
        [0.001]
    """
    given = {"weights": weights, "covariates": covariates, "groups": groups}
    rows = new_rows(checked_routing(routing), {"x": x, "h": h, "y": y}, **given)
    require_covariates(routing, covariates)
    return evidence_on(routing, rows, seed_from(key), shifts, permutations)


@eager
def validate(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    groups: Any = None,
    shifts: bool = False,
    held_out: float = 0.5,
    permutations: int = PERMUTATIONS,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Validation:
    """`route` on one part of the rows, and `evaluate` on the rest.

    Independent rows are split at random, groups are kept whole, and a series is cut in two.

    Args:
        x, h, y: Views of shape (N, d) or (N,), with their rows aligned.
        groups, shifts, permutations: As for `evaluate`. `groups` sets the sizes of the parts, so
            under `jit` it must be concrete.
        held_out: The share of the rows to test on.
        k, kernel, ridge, method, weights, covariates: As for `route`.
        key: Chooses the split, the landmarks and the draws. None is a fixed key.

    Returns:
        A `Validation`: the held-out correlations and p-values, and the `routing` that they test.

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 400))
        >>> v = rjax.validate(x, x**2, noise, k=1)
        >>> print(v.p_encoder < 0.05, v.p_decoder < 0.05)
        [ True] [False]
    """
    ranks, options = checked_ranks(k), checked_options(kernel, ridge, method, key)
    require_count("permutations", permutations)
    given = {"weights": weights, "covariates": covariates, "groups": groups}
    rows = options.read({"x": x, "h": h, "y": y}, **given)
    split, fitted, tested = hold_out(rows, options.seed, shifts, held_out)
    routing = announced(route_rows(fitted, options.but(seed=split.fit_seed), ranks))
    found = evidence_on(routing, tested, split.test_seed, shifts, permutations)
    return validation(found, routing, split)


def validation(found: Evaluation, routing: Routing, split: Split) -> Validation:
    parts = {"fitted_rows": xp.asarray(split.fitted), "held_out_rows": xp.asarray(split.tested)}
    return Validation(**vars(found), routing=routing, **parts)


def require_covariates(routing: Routing, covariates: Any) -> None:
    if covariates is None and routing.provenance.covariates is not None:
        raise ValueError("routing was fitted with covariates; pass those of the new rows")


@eager
def evidence_on(
    routing: Routing, rows: Rows, seed: Any, shifts: bool, permutations: int = PERMUTATIONS
) -> Evaluation:
    """`evaluate` for rows that are already checked."""
    # A permutation pairs rows of different devices, so each gets all the scores.
    scores = gathered(vars(routing.scores_of(rows.views, rows.valid)))
    weights, covariates = gathered((rows.weights, rows.covariates))
    scored = rows.but(views=scores, origins={}, weights=weights, covariates=covariates, split=None)
    draws = require_count("permutations", permutations)
    return evidence_in_scores(scored, (routing.sigma, routing.tau), seed, bool(shifts), draws)


@eager
def evaluate_pair(
    pair: CCA, a: ArrayLike, b: ArrayLike, groups: np.ndarray | None, key: Array | None
) -> tuple[Array, Array]:
    """Held-out correlations and p-values for `cca` of series: by groups, or else by shifts."""
    rows = new_rows(pair, {"a": a, "b": b}, groups=groups)
    u, w = (pair.readouts[name].score(rows.views[name], rows.valid) for name in "ab")
    scored = rows.but(views={"u": u, "w": w, "w_tilde": u[:, :0], "v": u[:, :0]}, origins={})
    strengths = pair.correlations, xp.zeros(0, u.dtype)
    found = evidence_in_scores(scored, strengths, seed_from(key), groups is None, PERMUTATIONS)
    return found.encoder, found.p_encoder


@compiled(3, 4)
def evidence_in_scores(
    scored: Rows, strengths: tuple[Array, Array], seed: Array, shifts: bool, permutations: int
) -> Evaluation:
    """The evidence in rows whose views are the scores u, w, w_tilde and v."""
    u, w, w_tilde, v = (scored.views[name] for name in ("u", "w", "w_tilde", "v"))
    fitted, share, groups = xp.concatenate(strengths), scored.all_shares(), scored.groups
    if scored.weights is None and not on_host():
        share = lax.optimization_barrier(share)  # XLA takes seconds to search a long constant
    basis = u[:, :0] if scored.covariates is None else covariate_basis(scored.covariates, share)
    outer, outer_varies = _standardize(xp.hstack([u, v]), share, basis, fitted)
    inner, inner_varies = _standardize(xp.hstack([w, w_tilde]), share, basis, fitted)
    outer, live = share[:, None] * outer, share > 0
    correlations = xp.clip(column_dots(outer, inner), -1, 1)

    order_seed, seed = random.split(seed)
    if shifts:
        order = xp.arange(len(u)) if groups is None else xp.argsort(groups, stable=True)
        null = nulls.by_shifts(order, live)
    elif groups is None:
        null = nulls.by_rows(live, order_seed)
    else:
        null = nulls.by_groups(groups, scored.group_count, live)
    # Residuals fill fewer dimensions than their permutations, and so correlate more by chance.
    room = linalg.safe_sqrt(1 - basis.any(0).sum(dtype=u.dtype) / live.sum(dtype=u.dtype))
    seeds = random.split(seed, permutations)
    p_values = nulls.p_values(*stop_gradient((outer, inner, room)), null, seeds)
    return evidence(correlations, p_values, outer_varies & inner_varies, strengths, scored.valid)


def evidence(
    correlations: Array,
    p_values: Array,
    varies: Array,
    strengths: tuple[Array, Array],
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

    encoder, decoder = report(slice(count)), report(slice(count, None))
    result = Evaluation(encoder[0], decoder[0], encoder[1], decoder[1], encoder[2], decoder[2])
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

"""`evaluate`: the evidence for each mode, on rows that the routing has not seen."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.numerics import linalg
from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import Valid, require_count
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.linalg import column_dots, matmul
from rjax.numerics.pytree import pytree
from rjax.numerics.shards import gathered
from rjax.routing.covariates import checked_covariates, covariate_basis
from rjax.routing.fitted_rows import checked_routing
from rjax.routing.problem import aligned_views
from rjax.routing.results import CCA, Routing, Scores
from rjax.routing.weights import checked_weights, row_shares
from rjax.stats import nulls
from rjax.stats.groups import group_codes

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

    def significant(self, *, level: float = SIGNIFICANCE) -> tuple[Array, Array]:
        """Which encoder modes, and which decoder modes, have p ≤ `level`."""
        return self.p_encoder <= level, self.p_decoder <= level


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
    """
    checked_routing(routing)
    views = aligned_views({"x": x, "h": h, "y": y})
    return evaluate_scores(
        routing,
        routing.scores(**views),
        groups=groups,
        shifts=shifts,
        weights=weights,
        covariates=covariates,
        permutations=permutations,
        key=key,
    )


def evaluate_scores(
    routing: Routing,
    scores: Scores,
    *,
    groups: Any,
    shifts: bool,
    weights: ArrayLike | None,
    covariates: Any,
    permutations: int,
    key: Array | None,
) -> Evaluation:
    # A permutation pairs rows of different devices, so each gets all the scores.
    scores, groups = gathered(scores), gathered(groups) if isinstance(groups, Array) else groups
    rows = len(jax.tree.leaves(scores)[0])
    permutations = require_count("permutations", permutations)
    weights, valid = checked_weights(weights, rows, routing.sigma.dtype)
    codes, count, groups_valid = (None, 0, True) if groups is None else group_codes(groups, rows)
    if covariates is None and routing.provenance.covariates is not None:
        raise ValueError("routing was fitted with covariates; pass those of the new rows")
    covariates, covariates_valid = checked_covariates(covariates, rows, routing.sigma.dtype)
    return _evaluate(
        scores,
        (routing.sigma, routing.tau),
        codes,
        *gathered((weights, covariates)),
        checked_key(key),
        valid & groups_valid & covariates_valid,
        count=count,
        shifts=bool(shifts),
        permutations=permutations,
    )


def evaluate_pair(
    pair: CCA, a: ArrayLike, b: ArrayLike, groups: np.ndarray | None, key: Array | None
) -> tuple[Array, Array]:
    """Held-out correlations and p-values for `cca` of series: by groups, or else by shifts."""
    scores = pair.scores(a=a, b=b)
    assert scores.a is not None
    codes, count, _ = (None, 0, True) if groups is None else group_codes(groups, len(scores.a))
    no_decoder = scores.a[:, :0]
    found = _evaluate(
        Scores(scores.a, scores.b, no_decoder, no_decoder),
        (pair.correlations, pair.correlations[:0]),
        codes,
        None,
        None,
        checked_key(key),
        True,
        count=count,
        shifts=groups is None,
        permutations=PERMUTATIONS,
    )
    return found.encoder, found.p_encoder


@jax.jit(static_argnames=("count", "shifts", "permutations"))
def _evaluate(
    scores: Scores,
    strengths: tuple[Array, Array],
    groups: Array | np.ndarray | None,
    weights: Array | None,
    covariates: Array | None,
    key: Array,
    valid: Valid,
    *,
    count: int,
    shifts: bool,
    permutations: int,
) -> Evaluation:
    u, w, w_tilde, v = jax.tree.leaves(scores)
    fitted, dtype = jnp.concatenate(strengths), u.dtype
    share = row_shares(weights, len(u), dtype)
    if weights is None:  # XLA takes seconds to fold a search of a long constant
        share = lax.optimization_barrier(share)
    basis = u[:, :0] if covariates is None else covariate_basis(covariates, share)
    outer, outer_varies = _standardize(jnp.hstack([u, v]), share, basis, fitted)
    inner, inner_varies = _standardize(jnp.hstack([w, w_tilde]), share, basis, fitted)
    outer = share[:, None] * outer
    correlations = jnp.clip(column_dots(outer, inner), -1, 1)

    order_key, key = jax.random.split(key)
    if shifts:
        null = nulls.by_shifts(
            jnp.arange(len(u)) if groups is None else jnp.argsort(groups), share > 0
        )
    elif groups is None:
        null = nulls.by_rows(share > 0, order_key)
    else:
        null = nulls.by_groups(jnp.asarray(groups), count, share > 0)
    # Residuals fill fewer dimensions than their permutations, and so correlate more by chance.
    room = linalg.safe_sqrt(1 - basis.any(0).sum(dtype=dtype) / (share > 0).sum(dtype=dtype))
    p_values = _p_values(*lax.stop_gradient((outer, inner)), room, null, key, permutations)
    return evidence(correlations, p_values, outer_varies & inner_varies, strengths, valid)


def evidence(
    correlations: Array,
    p_values: Array,
    varies: Array,
    strengths: tuple[Array, Array],
    valid: Valid,
) -> Evaluation:
    """The result, from the figures of the encoder's modes followed by the decoder's."""
    testable, absent, count = varies & valid, jnp.concatenate(strengths) == 0, len(strengths[0])

    def report(part: slice) -> tuple[Array, Array, Array]:
        tested, empty = testable[part], absent[part]
        running = lax.cummax(jnp.where(tested, p_values[part], 0))
        correlation = jnp.where(tested, correlations[part], jnp.where(empty, 0, jnp.nan))
        return correlation, jnp.where(tested, running, jnp.where(empty, 1, jnp.nan)), tested

    encoder, decoder = report(slice(count)), report(slice(count, None))
    result = Evaluation(encoder[0], decoder[0], encoder[1], decoder[1], encoder[2], decoder[2])
    return nan_unless(valid & jnp.isfinite(correlations).all(), result)


def is_testable(deviations: Array, strengths: Array) -> Array:
    """Which scores vary beyond rounding. On the fitted rows, each deviation was at least σ."""
    return deviations > math.sqrt(linalg.epsilon(deviations.dtype)) * strengths


def _standardize(scores: Array, share: Array, basis: Array, fitted: Array) -> tuple[Array, Array]:
    """Z-scores, and which columns vary."""
    scores = scores - lax.stop_gradient(scores[jnp.argmax(share)])
    centered = scores - matmul(share, scores)
    centered = centered - matmul(basis, matmul(basis.T * share, centered))
    deviation = linalg.safe_sqrt(matmul(share, centered**2))
    return centered * linalg.safe_reciprocal(deviation), is_testable(deviation, fitted)


def _p_values(
    outer: Array, inner: Array, room: Array, null: nulls.Null, key: Array, draws: int
) -> Array:
    outer, inner = jnp.where(null.used[:, None], outer[null.order], 0), inner[null.order]
    # A draw that differs from the data only by rounding counts as a tie.
    observed = room * column_dots(outer, inner) - 64 * linalg.epsilon(outer.dtype)
    as_large = lax.map(
        lambda key: column_dots(outer, inner[null.partners(key)]) >= observed,
        jax.random.split(key, draws),
        batch_size=max(1, min(draws, 2**20 // inner.size)),
    )
    return (1 + as_large.sum(0, dtype=outer.dtype)) / (1 + draws)

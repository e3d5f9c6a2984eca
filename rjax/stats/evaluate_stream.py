"""`evaluate` on a stream of held-out rows, in bounded memory."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import require_concrete, require_count
from rjax.routing.covariates import covariate_reader
from rjax.routing.featurizer import COVARIATES
from rjax.routing.fitted_rows import checked_routing
from rjax.routing.problem import seed_from
from rjax.routing.results import Routing, Scores
from rjax.routing.streaming.batches import (
    CHUNK_ROWS,
    VIEWS,
    Reader,
    Rows,
    counting_from,
    on_host,
    padded,
    select,
)
from rjax.routing.streaming.steps import piece_weights
from rjax.routing.streaming.totals import Totals, given_covariates, in_units, no_totals
from rjax.solvers.moments import Moments, batch_moments
from rjax.stats.evaluate import PERMUTATIONS, Evaluation, evaluate_scores, evidence, is_testable
from rjax.stats.kept_rows import KeptRows

TESTED_ROWS = 100_000
_PAIRS = [("outer", "outer"), ("inner", "inner"), ("outer", "inner")]
_MODES = ("u", "w", "w_tilde", "v")


def evaluate(
    routing: Routing,
    batches: Iterable[Any],
    *,
    shifts: bool = False,
    permutations: int = PERMUTATIONS,
    tested_rows: int = TESTED_ROWS,
    key: Array | None = None,
) -> Evaluation:
    """`rjax.evaluate` in one pass over held-out batches, which are as for `route_stream`.

    The correlations use every row. The permutation test uses at most `tested_rows`: a random
    choice of rows or of whole groups, or the start of a series. Up to that many rows, the
    p-values are those of `rjax.evaluate` too.

    Where rows of one sequence depend on each other, give each batch as a dict with `groups`.
    A label means the same group in every batch.
    """
    held_out = HeldOut(routing, shifts=shifts, tested_rows=tested_rows, key=key)
    require_count("permutations", permutations)
    for first, chunk in Reader(batches).chunks():
        with counting_from(first):
            held_out.add(chunk)
    return held_out.result(permutations)


class HeldOut:
    """The moments of the scores of all rows so far, and some of those scores for the test."""

    def __init__(
        self, routing: Routing, *, shifts: bool, tested_rows: int, key: Array | None
    ) -> None:
        require_concrete("stream.evaluate", (checked_routing(routing), key))
        self.routing, self.shifts, self.key = routing, bool(shifts), checked_key(key)
        capacity = require_count("tested_rows", tested_rows, minimum=128)
        self.kept = KeptRows(capacity, seed_from(key), series=self.shifts)
        self.totals: Totals | None = None
        self.covariates: FittedKernel | None = None

    def add(self, chunk: Rows) -> Rows:
        """Add the next rows, and return their scores by the names of `Scores`."""
        require_concrete("stream.evaluate", chunk)
        chunk, parts = on_host(chunk), []
        for start, count, piece in padded(chunk, CHUNK_ROWS if self.kept.seen else None):
            with counting_from(start):
                scored = self._score(piece)
                scored["weights"], _ = piece_weights(piece, count, self.routing.sigma.dtype)
                if self.totals is None:
                    self.totals = no_totals(jax.eval_shape(_summarize, scored, scored["weights"]))
                self.totals = _add(self.totals, scored)
                parts.append(select(on_host(scored), slice(count)))
                self.kept.add(parts[-1], piece["groups"][:count] if "groups" in piece else None)
        return {name: np.concatenate([part[name] for part in parts]) for name in _MODES}

    def result(self, permutations: int = PERMUTATIONS) -> Evaluation:
        if self.totals is None or self.kept.present < 2:
            raise ValueError(
                f"batches has {self.kept.present} rows of positive weight; a correlation needs 2"
            )
        rows, groups = self.kept.result()
        weights = rows["weights"]
        tested = evaluate_scores(
            self.routing,
            Scores(*(rows[name] for name in _MODES)),
            groups=groups,
            shifts=self.shifts,
            weights=None if (weights == 1).all() else weights,
            covariates=rows.get("covariates"),
            permutations=permutations,
            key=self.key,
        )
        return _conclude(self.totals.moments, tested, (self.routing.sigma, self.routing.tau))

    def _score(self, piece: Rows) -> Rows:
        scored = dict(vars(self.routing.scores(**{name: piece[name] for name in VIEWS})))
        if "covariates" in piece:
            table, dtype = piece["covariates"], self.routing.sigma.dtype
            if self.covariates is None:
                self.covariates = covariate_reader(table, dtype)
            scored["covariates"] = self.covariates.accept("covariates", table)[0]
        elif self.routing.provenance.covariates is not None:
            raise ValueError("routing was fitted with covariates; pass those of the new rows")
        return scored


def _summarize(scored: Rows, weights: Array) -> Moments:
    u, w, w_tilde, v = (scored[name] for name in _MODES)
    blocks = {"outer": jnp.hstack([u, v]), "inner": jnp.hstack([w, w_tilde])}
    if "covariates" not in scored:
        return batch_moments(blocks, weights, _PAIRS)
    blocks[COVARIATES] = scored["covariates"].astype(weights.dtype)
    return batch_moments(blocks, weights, [*_PAIRS, *((COVARIATES, name) for name in blocks)])


@jax.jit
def _add(totals: Totals, scored: Rows) -> Totals:
    weights, unit = in_units(scored["weights"])
    return totals.plus(_summarize(scored, weights), unit)


@jax.jit
def _conclude(whole: Moments, tested: Evaluation, strengths: tuple[Array, Array]) -> Evaluation:
    sums, fitted = given_covariates(whole), jnp.concatenate(strengths)
    outer, inner, cross = (jnp.diag(sums.covariance(*pair)) for pair in _PAIRS)
    outer, inner = linalg.safe_sqrt(outer), linalg.safe_sqrt(inner)
    correlations = jnp.clip(cross * linalg.safe_reciprocal(outer * inner), -1, 1)
    testable = is_testable(outer, fitted) & is_testable(inner, fitted)
    # A mode that varies only on rows that the test left out has no evidence for it.
    p_values = jnp.nan_to_num(jnp.concatenate([tested.p_encoder, tested.p_decoder]), nan=1)
    return evidence(correlations, p_values, testable, strengths, True)

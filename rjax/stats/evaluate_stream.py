"""`evaluate` on a stream of held-out rows, in bounded memory."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array

from rjax.inputs.arguments import require_concrete, require_count, seed_from
from rjax.inputs.batches import (
    CHUNK_ROWS,
    Arrays,
    Reader,
    Seen,
    in_numpy,
    join,
    length,
    pieces,
    select,
    view_name,
)
from rjax.inputs.categories import group_codes
from rjax.inputs.reservoir import lots
from rjax.inputs.rows import Rows
from rjax.inputs.views import SHIFTABLE, Expected, checked_view
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, evaluate_now, xp
from rjax.numerics.hashing import row_hashes
from rjax.routing.fitted_rows import checked_routing
from rjax.routing.results import Routing, require_observed
from rjax.routing.tally import stream_rows
from rjax.solvers import moments
from rjax.solvers.moments import COVARIATES, Moments
from rjax.solvers.totals import Totals, in_units
from rjax.stats.correlation import correlation_from
from rjax.stats.dependence import FIRST_ROWS, Dependence, ViewSample, find_dependence, settled
from rjax.stats.evaluate import (
    PERMUTATIONS,
    evidence,
    evidence_in_scores,
    is_testable,
    require_covariates,
)
from rjax.stats.evidence import Evaluation
from rjax.stats.splits import Design, design_for

TESTED_ROWS = 100_000
_FEWEST_GROUPS = 64  # rather than keep fewer, long groups are cut short
_PAIRS = [("outer", "outer"), ("inner", "inner"), ("outer", "inner")]
_MODES = ("u", "w", "w_tilde", "v")


def evaluate(
    routing: Routing | Mapping[tuple[Any, Any], Routing],
    batches: Iterable[Any],
    *,
    shifts: bool = False,
    permutations: int = PERMUTATIONS,
    tested_rows: int = TESTED_ROWS,
    key: Array | None = None,
) -> Any:
    """`rjax.evaluate` in one pass over held-out batches.

    Args:
        routing: One routing, or the dict that a stream of several views gives.
        batches: As for `route_stream`. Their sequences are the groups, unless a batch is a dict
            with `groups`. A label means the same group in every batch.
        shifts, permutations, key: As for `rjax.evaluate`.
        tested_rows: The most rows for the permutation test: a random choice of rows or of whole
            groups, or the start of a series. Up to that many, the p-values are those of
            `rjax.evaluate`. The correlations use every row.

    Returns:
        An `Evaluation`, or a dict of them with the keys of `routing`.

    Example:
        >>> import numpy as np, rjax
        >>> x, *new = np.random.default_rng(0).normal(size=(3, 200))
        >>> r = rjax.route(x, x**2, x, k=1)
        >>> print(rjax.stream.evaluate(r, [(part, part**2, part) for part in new]).p_encoder)
        [0.001]
    """
    require_count("permutations", permutations)
    routings = routing if isinstance(routing, Mapping) else {("h", "y"): routing}
    tests = {
        pair: HeldOut(each, seed_from(key), shifts, tested_rows) for pair, each in routings.items()
    }
    columns = {
        name: each.kernels[role].columns
        for (h, y), each in routings.items()
        for role, label in zip("xhy", ("x", h, y), strict=True)
        for name in (view_name(role, label), *[role] * (label == role))
    }
    for _, chunk in Reader(batches, seen=Seen(columns)).chunks():
        for (h, y), test in tests.items():
            test.add(chunk, {"x": "x", "h": _find(chunk, "h", h), "y": _find(chunk, "y", y)})
    found = {pair: test.result(permutations) for pair, test in tests.items()}
    return found if isinstance(routing, Mapping) else found["h", "y"]


class HeldOut:
    """The moments of the scores of all rows so far, and some of those scores for the test.

    Without a `design`, it looks for dependence among the rows, as `evaluate` does.
    """

    def __init__(
        self,
        routing: Routing,
        seed: Any,
        shifts: bool,
        tested_rows: int,
        design: Design | None = None,
    ) -> None:
        require_concrete("stream.evaluate", (checked_routing(routing), seed))
        require_observed(routing)
        self.routing, self.seed, self.shifts = routing, seed, bool(shifts)
        capacity = require_count("tested_rows", tested_rows, minimum=128)
        self.kept = KeptRows(capacity, seed, series=self.shifts)
        self.design = Design.of(True, Dependence()) if shifts else design
        self.first_rows: list[Arrays] = []
        self.totals: Totals | None = None
        self.covariates: Expected | None = None

    def add(self, chunk: Arrays, names: Mapping[str, str]) -> Arrays:
        """Add the next rows, whose views have these `names` by role, and return their scores."""
        require_concrete("stream.evaluate", chunk)
        require_covariates(self.routing, table := chunk.get("covariates"))
        if table is not None and self.covariates is None:
            origin = checked_view("covariates", table, SHIFTABLE, self.routing.sigma.dtype)[1]
            self.covariates = Expected(origin, table.shape[1])
        chunk, first = in_numpy(chunk), self.kept.seen
        groups = chunk.get("groups")
        given = {name: array for name, array in chunk.items() if name != "groups"}
        self.totals, parts = _add(
            self.routing, self.totals, given, names, self.covariates, first, self.design is None
        )
        scored = select(join([in_numpy(part) for part in parts]), slice(length(chunk)))
        views = {role: scored.pop(role) for role in "xhy" if role in scored}
        if views and first < FIRST_ROWS:
            self.first_rows.append(views | {name: scored[name] for name in ("hashes", "weights")})
        self.kept.add(scored, groups)
        return scored

    def result(self, permutations: int = PERMUTATIONS) -> Evaluation:
        if self.totals is None or self.kept.present < 2:
            raise ValueError(
                f"batches has {self.kept.present} rows of positive weight; a correlation needs 2"
            )
        kept, groups = self.kept.result()
        codes, count, _ = (None, 0, True) if groups is None else group_codes(groups, len(groups))
        found = (
            Dependence() if self.design else evaluate_now(self._dependence, (kept, codes), count)
        )
        weights = None if (kept["weights"] == 1).all() else kept["weights"]
        scores, dtype = {name: kept[name] for name in _MODES}, self.routing.sigma.dtype
        scored = Rows(scores, {}, weights, kept.get("covariates"), codes, True, dtype, count)
        design = self.design or design_for(codes, False, found)
        strengths = self.routing.sigma, self.routing.tau
        tested = evidence_in_scores(scored, strengths, design, self.seed, permutations)
        return _conclude(self.totals.moments, tested, strengths, design)

    def _dependence(self, given: tuple[Arrays, Any], count: int) -> Dependence:
        (kept, groups), head = given, select(join(self.first_rows), slice(FIRST_ROWS))
        if count == len(kept["weights"]):
            return Dependence()

        def among(rows: Arrays, **how: Any) -> Dependence:
            views = {
                role: ViewSample(
                    hashes,
                    functools.partial(head.get, role),
                    self.routing.kernels[role].compares_labels,
                )
                for role, hashes in zip("xhy", rows["hashes"].T, strict=True)
            }
            return find_dependence(views, rows["weights"] > 0, **how)

        first = among(kept, groups=groups, count=count, in_order=False).first
        return settled(Dependence(among(head).serial if groups is None else None, first))


class KeptRows:
    """At most `capacity` rows: the groups with the lowest lots, each from its start.

    Without groups, each row is a group of its own, and a `series` is one group. Which rows are
    kept depends on their places and groups alone, so the permutation test keeps its level.
    """

    def __init__(self, capacity: int, seed: Array | np.ndarray, *, series: bool) -> None:
        self.capacity, self.seed, self.series = capacity, seed, series
        self.seen = self.present = 0
        self._parts: list[Arrays] = []
        self._held = 0
        self._worst, self._longest = np.iinfo(np.uint64).max, capacity

    def add(self, rows: Arrays, groups: np.ndarray | None) -> None:
        places = self.seen + np.arange(len(rows["weights"]))
        if groups is None:
            rows = rows | {"lot": lots(places * (not self.series), self.seed)}
        elif (missing := np.flatnonzero(groups != groups)).size:
            raise ValueError(f"groups has NaN in row {self.seen + missing[0]}")
        else:
            rows = rows | {"lot": lots(groups, self.seed), "groups": groups}
        live = rows["weights"] > 0
        self.seen, self.present = self.seen + len(places), self.present + int(live.sum())
        if (chosen := live & (rows["lot"] <= self._worst)).any():
            self._parts.append(select(rows, chosen))
            self._held += int(chosen.sum())
        if self._held > 2 * self.capacity:
            self._thin()

    def result(self) -> tuple[Arrays, np.ndarray | None]:
        """The rows in the stream's order, and their groups."""
        self._thin()
        return self._parts[0], self._parts[0].get("groups")

    def _thin(self) -> None:
        rows = {name: np.concatenate([p[name] for p in self._parts]) for name in self._parts[0]}
        order = np.argsort(rows["lot"], kind="stable")
        drawn, starts, lengths = np.unique(rows["lot"][order], True, return_counts=True)
        fitting = int(np.sum(np.cumsum(np.minimum(lengths, self._longest)) <= self.capacity))
        count = max(fitting, min(len(drawn), _FEWEST_GROUPS))
        if count > fitting:
            self._longest = self.capacity // count
        if count < len(drawn):
            self._worst = drawn[count - 1]
        position = np.arange(len(order)) - np.repeat(starts, lengths)
        chosen = (position < self._longest) & (rows["lot"][order] <= self._worst)
        self._parts, self._held = [select(rows, np.sort(order[chosen]))], int(chosen.sum())


def _find(chunk: Arrays, role: str, label: Any) -> str:
    if view_name(role, label) in chunk:
        return view_name(role, label)
    if label == role and role in chunk:
        return role
    raise ValueError(f"the batches have no view {label!r} for {role}, which a routing needs")


@eager
def _add(
    routing: Routing,
    totals: Totals | None,
    chunk: Arrays,
    names: Mapping[str, str],
    covariates: Expected | None,
    first: int,
    with_views: bool,
) -> tuple[Totals | None, list[Arrays]]:
    expected, parts = {name: routing.kernels[role].expected() for role, name in names.items()}, []
    for start, _, piece in pieces(chunk, CHUNK_ROWS if first else None):
        rows = stream_rows(piece, expected, covariates, routing.sigma.dtype, first + start)
        scored = vars(routing.scores_of(rows.only(**names).views, True)) | {"weights": rows.weights}
        parts.append(scored if covariates is None else scored | {"covariates": rows.covariates})
        totals = _with_scores(totals, parts[-1])
        if with_views:
            views = rows.only(**names).views
            parts[-1] |= views | {
                "hashes": xp.stack([row_hashes(views[role]) for role in "xhy"], 1)
            }
    return totals, parts


@compiled()
def _with_scores(totals: Totals | None, scored: Arrays) -> Totals:
    (u, w, w_tilde, v), (weights, unit) = (
        (scored[name] for name in _MODES),
        in_units(scored["weights"]),
    )
    blocks, pairs = {"outer": xp.hstack([u, v]), "inner": xp.hstack([w, w_tilde])}, _PAIRS
    if "covariates" in scored:
        blocks[COVARIATES] = scored["covariates"].astype(weights.dtype)
        pairs = [*pairs, *((COVARIATES, name) for name in blocks)]
    centered = {name: moments.center(block, weights) for name, block in blocks.items()}
    sums = moments.gather(centered, weights, pairs)
    return Totals.of(sums, unit) if totals is None else totals.plus(sums, unit)


@compiled()
def _conclude(
    whole: Moments, tested: Evaluation, strengths: tuple[Array, Array], design: Design
) -> Evaluation:
    sums, fitted = whole.with_white_covariates(), xp.concatenate(strengths)
    outer, inner, cross = (xp.diag(sums.partial_covariance(*pair)) for pair in _PAIRS)
    correlations = correlation_from(cross, outer, inner)
    outer, inner = linalg.safe_sqrt(outer), linalg.safe_sqrt(inner)
    testable = is_testable(outer, fitted) & is_testable(inner, fitted)
    # A mode that varies only on rows that the test left out has no evidence for it.
    p_values = xp.nan_to_num(xp.concatenate([tested.p_encoder, tested.p_decoder]), nan=1)
    return evidence(correlations, p_values, testable, strengths, design, True)

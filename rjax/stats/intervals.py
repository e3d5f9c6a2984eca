"""Intervals for a routing, from refitting it on random halves of the rows."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from rjax.inputs.arguments import namespace, require_count, require_scalar, seed_from
from rjax.inputs.rows import Rows, row_shares
from rjax.numerics import linalg, random
from rjax.numerics.backend import (
    compiled,
    eager,
    evaluate_now,
    is_traced,
    scatter,
    to_numpy,
    workers,
    xp,
)
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.grids import map_grid
from rjax.numerics.pytree import pytree, showing, static
from rjax.numerics.sharding import gathered
from rjax.routing.definition import cca_rows, route_rows
from rjax.routing.diagnostics import announce
from rjax.routing.fitted_rows import (
    CenteredScores,
    centered_scores,
    frozen_options,
    refittable_scores,
    views_for,
)
from rjax.routing.options import Options
from rjax.routing.results import CCA, Routing, Summary
from rjax.stats.alignment import alignment, carry
from rjax.stats.correlation import correlation_matrix
from rjax.stats.dependence import dependence_in
from rjax.stats.splits import by_shifts, concrete_groups, gather, independent_units

FEWEST_UNITS = 8
_MANY_ROWS = 4096
_ALIGNING_ROWS = 2048
_MOST_AT_ONCE = 4  # a half takes a quarter of the memory of the exact fit
_MOST_BIAS, _MOST_OVERFIT = 0.99, 0.8
# By the simulations of benchmarks/calibration.py.
_SPENT_UNITS, _HEAVY_TAILS, _LONG_UNIT = 6, 8, 4


class TooFewUnitsError(ValueError):
    """The independent rows or groups are too few for intervals that cover."""


@pytree
class Entries:
    """One array for each quantity, whose last axes are those of the routing's field."""

    sigma: Array
    tau: Array
    principal_angles: Array
    R: Array

    __repr__ = showing("sigma", "tau", "principal_angles", "R")


@pytree
class Intervals(Entries):
    """`sigma`, `tau`, `principal_angles` and `R` have a first axis of two: low, then high.

    Attributes:
        draws: The refits on halves, with R aligned to the routing's own modes.
        converged: The routing and every refit converged.
        rows, level: The number of fitted rows of positive weight, and the intended coverage.
    """

    draws: Entries
    converged: Bool[Array, ""]
    rows: Int[Array, ""]
    level: float = static()

    __repr__ = Entries.__repr__

    def rows_needed(self, precision: ArrayLike) -> Entries:
        """The rows that would bring each half-width down to `precision`, as it falls like 1/√N.

        Where an interval reaches the end of its range, or modes are tied, more are needed.

        Args:
            precision: The half-width that is wanted.

        Returns:
            A number of rows for each entry of `sigma`, `tau`, `principal_angles` and `R`.
        """
        valid = require_scalar("precision", precision)
        bounds = Entries(self.sigma, self.tau, self.principal_angles, self.R)
        rows = jax.tree.map(
            lambda ends: xp.ceil(self.rows * ((ends[1] - ends[0]) / 2 / precision) ** 2), bounds
        )
        return nan_unless(valid, rows)


@pytree
class PairIntervals:
    """`correlations` has a first axis of two: low, then high. The rest is as in `Intervals`."""

    correlations: Float[Array, "2 k"]
    draws: Float[Array, "resamples k"]
    converged: Bool[Array, ""]
    rows: Int[Array, ""]
    level: float = static()

    __repr__ = showing("correlations")


@eager
def intervals(
    routing: Routing | CCA,
    x: ArrayLike,
    h: ArrayLike,
    y: Any = None,
    *,
    level: float = 0.9,
    resamples: int | None = None,
    groups: Any = None,
    shifts: bool = False,
    mask: ArrayLike | None = None,
    key: Array | None = None,
) -> Any:
    """Where σ, τ, the principal angles and R would lie with endless rows, at this kernel and λ.

    In-sample σ and τ are too high, so their intervals are moved down, and may not contain them.

    Args:
        routing: The result of `route` or of `cca` on these rows. Its weights and covariates are
            used again. Each row is one observation, whatever its weight.
        x, h, y: The fitted rows, in their order; for a `cca`, its two views. For a causal routing,
            `y` is its `downstream` or its `gradients`.
        level: The intended coverage of each interval by itself.
        resamples: The number of refits. None is 32, or 12 beyond 4,096 rows. Fewer give wider
            intervals, not less coverage.
        groups, shifts: How rows depend on each other, as for `evaluate`.
        mask: That of the fit, which is remembered if it is not given.
        key: Chooses the halves. None is a fixed key.

    Returns:
        `Intervals`: the low and the high end of `sigma`, `tau`, `principal_angles` and `R`. For a
        `cca`, `PairIntervals`, with those of `correlations`.

    Raises:
        ValueError: If the rows or groups are in effect fewer than 8.

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> r = rjax.route(x, x + noise, x, k=1, kernel=rjax.Linear(), ridge=0)
        >>> low, high = rjax.stats.intervals(r, x, x + noise, x).sigma[:, 0]
        >>> print(low < 0.5**0.5 < high)
        True
    """
    scores, fitted = refittable_scores(routing, views_for(routing, x, h, y), mask, groups)
    rows = len(fitted)
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must be a static share between 0 and 1, not {level!r}")
    resamples = (32 if rows <= _MANY_ROWS else 12) if resamples is None else resamples
    seeds = random.split(seed_from(key), require_count("resamples", resamples, 2))
    shifts = by_shifts(fitted, groups, shifts)
    units = independent_units(concrete_groups(fitted), shifts, rows, dependence_in(fitted, shifts))
    effective, evenness = unit_counts(units, fitted.weights)
    valid = effective > FEWEST_UNITS - 0.01
    if not is_traced(valid) and not valid:
        raise TooFewUnitsError(
            f"intervals need {FEWEST_UNITS} independent rows or groups of like size, and these "
            f"count as only {effective:.2g}; bring more, or cut long groups into independent parts"
        )

    # A half differs from the whole as the whole differs from the truth, in bias and in variance.
    count, size, ratio = 0, rows // 2, 1.0
    if not is_traced(units):
        lengths = np.sort(np.bincount(units))
        count = len(lengths)
        size, ratio = int(lengths[-(count // 2) :].sum()), (count // 2) / (count - count // 2)
    own, options = fitted.only(**{name: name for name in fitted.views}), frozen_options(routing)
    draws, converged = _draw(
        routing, scores, own.but(split=None), options, units, seeds, count, size
    )
    width = _width(level, resamples, effective, evenness, rows)
    width = width * math.sqrt(ratio * (1 + ratio / resamples))
    rest = {
        "converged": converged & valid,
        "rows": xp.count_nonzero(fitted.all_shares()),
        "level": level,
    }
    if isinstance(routing, CCA):
        ends = _pair_ends(routing.correlations, draws, ratio, width.astype(fitted.dtype))
        result = PairIntervals(nan_unless(valid, ends), draws, **rest)
    else:
        entries = _ends(routing.summary, draws, ratio, width.astype(fitted.dtype))
        result, ends = Intervals(**vars(nan_unless(valid, entries)), draws=draws, **rest), entries.R
    announce(converged, ends, lambda: routing.problems() or [_HALF_FAILED])
    return result


_HALF_FAILED = "a fit to half the rows failed; raise the ridge, or bring more rows"


def unit_counts(units: Any, weights: Any) -> tuple[Any, Any]:
    """How many equal units would give a mean as exactly as these do, and how many its variance."""

    def counts(given: tuple[Array, Array | None]) -> tuple[Array, Array]:
        shares = row_shares(gathered(given[1]), len(given[0]), np.dtype(np.float32))
        masses = scatter(xp.zeros_like(shares), given[0], shares, add=True)
        masses = masses / masses.max()
        return masses.sum() ** 2 / xp.sum(masses**2), xp.sum(masses**2) ** 2 / xp.sum(masses**4)

    found = evaluate_now(counts, (units, weights))
    return found if is_traced(found) else to_numpy(found)


def _width(level: float, resamples: int, effective: Any, evenness: Any, rows: int) -> Any:
    """Student's quantile, with Satterthwaite's degrees of freedom. A few units overfit besides.

    Sums of products over dependent rows have heavy tails, so long units tell less of their spread.
    """
    from scipy.special import stdtrit

    module, grid = namespace(effective), np.linspace(1e-4, 2, 400, dtype=np.float32)
    by_units = module.maximum(module.minimum(evenness - 1, effective - _SPENT_UNITS), 1)
    if_long = module.minimum(by_units, _HEAVY_TAILS + effective / _HEAVY_TAILS)
    by_units = module.where(rows > _LONG_UNIT * effective, if_long, by_units)
    quantiles = stdtrit(1 / grid, (1 + level) / 2).astype(np.float32)
    return module.asarray(module.interp(1 / (resamples - 1) + 1 / by_units, grid, quantiles))


@compiled(6, 7)
def _draw(
    fit: Routing | CCA,
    scores: CenteredScores,
    rows: Rows,
    options: Options,
    units: np.ndarray,
    seeds: Array,
    count: int,
    size: int,
) -> tuple[Any, Array]:
    """Refits on half of `count` units. If that is unknown, 0, on the first `size` rows of them."""
    weights = xp.ones(len(rows), rows.dtype) if rows.weights is None else rows.weights
    few = np.arange(0, size, -(-size // _ALIGNING_ROWS))

    def refit(draw: Array) -> tuple[Any, Array]:
        turns = random.permutation(seeds[draw], count or len(rows))[units]
        half = gather(turns < (count // 2 or xp.sort(turns)[size]), weights, size)
        if isinstance(fit, CCA):
            pair = cca_rows(half.of(rows), options, len(fit.correlations))
            return pair.correlations, pair.converged
        again = route_rows(own := half.of(rows), options, (len(fit.sigma), len(fit.tau)))
        some = own.only(h="h").take(few)
        new = centered_scores(again, some)
        maps = [
            alignment(correlation_matrix(old[half.rows[few]], new, some.all_shares()), *blocks)
            for old, new, *blocks in (
                (scores.w, new.w, fit.encoder.blocks, again.encoder.blocks),
                (scores.w_tilde, new.w_tilde, fit.decoder.blocks, again.decoder.blocks),
            )
        ]
        entries = Entries(again.sigma, again.tau, again.principal_angles, carry(again.R, *maps))
        return entries, again.converged

    at_once = min(workers(), _MOST_AT_ONCE)
    draws, converged = map_grid(refit, (len(seeds),), at_once, recompute=False)
    return draws, converged.all() & fit.converged


@compiled()
def _pair_ends(fitted: Array, draws: Array, ratio: float, width: Array) -> Array:
    return _strength_ends(fitted, draws, ratio, width)


@compiled()
def _ends(routing: Summary, draws: Entries, ratio: float, width: Array) -> Entries:
    sides = xp.array([-1, 1], routing.R.dtype)

    angles = routing.principal_angles
    squares = xp.cos(angles) ** 2
    squares -= ratio * ((xp.cos(draws.principal_angles) ** 2).mean(0) - squares)
    center = xp.arctan2(linalg.safe_sqrt(1 - squares), linalg.safe_sqrt(squares))
    # Spreads are about the fit itself, so modes that mix between halves widen the interval.
    spread = linalg.safe_sqrt(((draws.principal_angles - angles) ** 2).mean(0))
    reach = width * linalg.safe_sqrt(((draws.R - routing.R) ** 2).mean(0))
    # As a fit overfits, its angles and those of its halves close alike, and hide their spread.
    is_causal, strengths, drawn = routing.kind == "causal", routing.sigma, draws.sigma
    if not is_causal:
        strengths, drawn = xp.append(strengths, routing.tau), xp.hstack([drawn, draws.tau])
    overfit = xp.clip(_information_bias(strengths, drawn, ratio)[1].mean(), 0, _MOST_OVERFIT)
    margin = width * spread / (1 - overfit) + xp.abs(center - angles) / 2
    return Entries(
        _strength_ends(routing.sigma, draws.sigma, ratio, width),
        (_causal_ends if is_causal else _strength_ends)(routing.tau, draws.tau, ratio, width),
        xp.clip(center + sides[:, None] * margin, 0, np.pi / 2),
        xp.clip(routing.R + sides[:, None, None] * reach, -1, 1),
    )


def _information_bias(fitted: Array, draws: Array, ratio: float) -> tuple[Array, Array]:
    """−log(1 − σ²), to which bias adds; and that bias."""
    own, drawn = (-xp.log1p(-(_below_one(each) ** 2)) for each in (fitted, draws))
    return own, ratio * (drawn.mean(0) - own)


def _below_one(strengths: Array) -> Array:
    return xp.minimum(strengths, 1 - linalg.epsilon(strengths.dtype))


def _strength_ends(fitted: Array, draws: Array, ratio: float, width: Array) -> Float[Array, "2 k"]:
    """The spread is nearly the same everywhere in artanh σ."""
    information, bias = _information_bias(fitted, draws, ratio)
    fitted, draws = _below_one(fitted), _below_one(draws)
    share = xp.clip(bias * linalg.safe_reciprocal(information), 0, _MOST_BIAS)
    center = xp.arccosh(xp.exp(xp.maximum(information - bias, 1e-6) / 2))
    margin = width * _deviation(xp.arctanh(draws))
    # The correction is of first order. Were the rest a geometric series, this would be its sum.
    rest = xp.abs(xp.arctanh(fitted) - center) * share / (1 - share)
    high = xp.minimum(center + rest, xp.maximum(center, xp.arctanh(fitted))) + margin
    return (fitted != 0).astype(fitted.dtype) * xp.tanh(
        xp.stack([xp.maximum(center - margin - rest, 0), high])
    )


def _causal_ends(fitted: Array, draws: Array, ratio: float, width: Array) -> Float[Array, "2 k"]:
    """τ has no upper limit. Bias adds to its square."""
    center = linalg.safe_sqrt(fitted**2 - ratio * ((draws**2).mean(0) - fitted**2))
    margin = width * _deviation(draws) + xp.abs(fitted - center) / 2
    return xp.where(fitted == 0, 0, xp.stack([xp.maximum(center - margin, 0), center + margin]))


def _deviation(draws: Array) -> Array:
    return linalg.safe_sqrt(draws.var(0, ddof=1))

"""Intervals for a routing, from refitting it on random halves of the rows."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from rjax.inputs.arguments import require_count, require_scalar, seed_from
from rjax.inputs.rows import Rows
from rjax.numerics import linalg, random
from rjax.numerics.backend import compiled, eager, nan_unless, workers, xp
from rjax.numerics.grids import map_grid
from rjax.numerics.pytree import pytree, showing, static
from rjax.routing.definition import route_rows
from rjax.routing.diagnostics import announce
from rjax.routing.fitted_rows import CenteredScores, centered_scores, fitted_scores, frozen_options
from rjax.routing.options import Options
from rjax.routing.results import Routing, Summary
from rjax.stats.alignment import alignment, carry
from rjax.stats.correlation import correlation_matrix
from rjax.stats.splits import concrete_groups, gather, independent_units

FEWEST_UNITS = 4
_MANY_ROWS = 4096
_ALIGNING_ROWS = 2048
_MOST_AT_ONCE = 4  # a half takes a quarter of the memory of the exact fit
_MOST_BIAS = 0.99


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


@eager
def intervals(
    routing: Routing,
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    level: float = 0.9,
    resamples: int | None = None,
    groups: Any = None,
    shifts: bool = False,
    key: Array | None = None,
) -> Intervals:
    """Where σ, τ, the principal angles and R would lie with endless rows, at this kernel and λ.

    In-sample σ and τ are too high, so their intervals are moved down, and may not contain them.

    Args:
        routing: The result of `route` on these rows. Its weights and covariates are used again.
            Each row is one observation, whatever its weight.
        x, h, y: The fitted rows, in their order.
        level: The intended coverage of each interval by itself.
        resamples: The number of refits. None is 32, or 12 beyond 4,096 rows. Fewer give wider
            intervals, not less coverage.
        groups, shifts: How rows depend on each other, as for `evaluate`.
        key: Chooses the halves. None is a fixed key.

    Returns:
        `Intervals`: the low and the high end of `sigma`, `tau`, `principal_angles` and `R`.

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> r = rjax.route(x, x + noise, x, k=1, kernel=rjax.Linear(), ridge=0)
        >>> low, high = rjax.stats.intervals(r, x, x + noise, x).sigma[:, 0]
        >>> print(low < 0.5**0.5 < high)
        True
    """
    scores, fitted = fitted_scores(routing, x, h, y, groups)
    rows = len(fitted)
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must be a static share between 0 and 1, not {level!r}")
    resamples = (32 if rows <= _MANY_ROWS else 12) if resamples is None else resamples
    seeds = random.split(seed_from(key), require_count("resamples", resamples, 2))
    units = independent_units(concrete_groups(fitted), shifts, rows)
    lengths = np.sort(np.bincount(units))
    if (count := len(lengths)) < FEWEST_UNITS:
        raise ValueError(f"intervals need {FEWEST_UNITS} independent rows or groups, not {count}")

    size, own = int(lengths[-(count // 2) :].sum()), fitted.only(x="x", h="h", y="y")
    options = frozen_options(routing)
    draws, converged = _draw(
        routing, scores, own.but(split=None), options, units, seeds, count, size
    )

    from scipy.special import stdtrit

    # A half differs from the whole as the whole differs from the truth, in bias and in variance.
    ratio = (count // 2) / (count - count // 2)
    effective = lengths.sum() ** 2 / np.sum(lengths**2.0)  # a few long groups count as few
    freedom = 1 / (1 / (resamples - 1) + 1 / max(effective - 1, 1))
    width = float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(ratio * (1 + ratio / resamples))
    ends = _ends(routing.summary, draws, ratio, width)
    result = Intervals(
        **vars(ends),
        draws=draws,
        converged=converged,
        rows=xp.count_nonzero(fitted.all_shares()),
        level=level,
    )
    announce(converged, ends.R, lambda: routing.problems() or [_HALF_FAILED])
    return result


_HALF_FAILED = "a fit to half the rows failed; raise the ridge, or bring more rows"


@compiled(6, 7)
def _draw(
    routing: Routing,
    scores: CenteredScores,
    rows: Rows,
    options: Options,
    units: np.ndarray,
    seeds: Array,
    count: int,
    size: int,
) -> tuple[Entries, Array]:
    weights = xp.ones(len(rows), rows.dtype) if rows.weights is None else rows.weights
    few = np.arange(0, size, -(-size // _ALIGNING_ROWS))

    def refit(draw: Array) -> tuple[Entries, Array]:
        half = gather(random.permutation(seeds[draw], count)[units] < count // 2, weights, size)
        again = route_rows(own := half.of(rows), options, (len(routing.sigma), len(routing.tau)))
        some = own.only(h="h").take(few)
        new = centered_scores(again, some)
        maps = [
            alignment(correlation_matrix(old[half.rows[few]], new, some.all_shares()), *blocks)
            for old, new, *blocks in (
                (scores.w, new.w, routing.encoder.blocks, again.encoder.blocks),
                (scores.w_tilde, new.w_tilde, routing.decoder.blocks, again.decoder.blocks),
            )
        ]
        entries = Entries(again.sigma, again.tau, again.principal_angles, carry(again.R, *maps))
        return entries, again.converged

    draws, converged = map_grid(
        refit, (len(seeds),), min(workers(), _MOST_AT_ONCE), recompute=False
    )
    return draws, converged.all() & routing.converged


@compiled()
def _ends(routing: Summary, draws: Entries, ratio: float, width: float) -> Entries:
    sides = xp.array([-1, 1], routing.R.dtype)

    angles = routing.principal_angles
    squares = xp.cos(angles) ** 2
    squares -= ratio * ((xp.cos(draws.principal_angles) ** 2).mean(0) - squares)
    center = xp.arctan2(linalg.safe_sqrt(1 - squares), linalg.safe_sqrt(squares))
    margin = width * _deviation(draws.principal_angles) + xp.abs(center - angles) / 2
    # The spread is about R itself, so modes that mix between halves widen the interval.
    reach = width * linalg.safe_sqrt(((draws.R - routing.R) ** 2).mean(0))
    return Entries(
        _strength_ends(routing.sigma, draws.sigma, ratio, width),
        _strength_ends(routing.tau, draws.tau, ratio, width),
        xp.clip(center + sides[:, None] * margin, 0, np.pi / 2),
        xp.clip(routing.R + sides[:, None, None] * reach, -1, 1),
    )


def _strength_ends(fitted: Array, draws: Array, ratio: float, width: float) -> Float[Array, "2 k"]:
    """Bias adds to −log(1 − σ²), and the spread is nearly the same everywhere in artanh σ."""
    fitted, draws = (xp.minimum(s, 1 - linalg.epsilon(s.dtype)) for s in (fitted, draws))
    information = -xp.log1p(-(fitted**2))
    bias = ratio * (-xp.log1p(-(draws**2)).mean(0) - information)
    share = xp.clip(bias * linalg.safe_reciprocal(information), 0, _MOST_BIAS)
    center = xp.arccosh(xp.exp(xp.maximum(information - bias, 1e-6) / 2))
    margin = width * _deviation(xp.arctanh(draws))
    # The correction is of first order. Were the rest a geometric series, this would be its sum.
    rest = xp.abs(xp.arctanh(fitted) - center) * share / (1 - share)
    high = xp.minimum(center + rest, xp.maximum(center, xp.arctanh(fitted))) + margin
    return (fitted != 0).astype(fitted.dtype) * xp.tanh(
        xp.stack([xp.maximum(center - margin - rest, 0), high])
    )


def _deviation(draws: Array) -> Array:
    return linalg.safe_sqrt(draws.var(0, ddof=1))

"""Intervals for a routing, from refitting it on random halves of the rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from rjax.kernels.fitted import without_origin
from rjax.numerics import linalg
from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import require_count, require_scalar
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.pytree import pytree, static
from rjax.routing.covariates import regress_out
from rjax.routing.diagnostics import announce
from rjax.routing.fitted_rows import Centered, fitted_scores
from rjax.routing.options import frozen_options
from rjax.routing.problem import checked_ridge
from rjax.routing.results import Routing, Summary
from rjax.routing.route import route
from rjax.stats.alignment import alignment, carry
from rjax.stats.correlation import correlation_matrix
from rjax.stats.splits import gather, independent_units, take

FEWEST_UNITS = 4
_MANY_ROWS = 4096
_ALIGNING_ROWS = 2048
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
        """
        valid = require_scalar("precision", precision)
        bounds = Entries(self.sigma, self.tau, self.principal_angles, self.R)
        rows = jax.tree.map(
            lambda ends: jnp.ceil(self.rows * ((ends[1] - ends[0]) / 2 / precision) ** 2), bounds
        )
        return nan_unless(valid, rows)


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
        level: The intended coverage of each interval by itself.
        resamples: The number of refits. None is 32, or 12 beyond 4,096 rows. Fewer give wider
            intervals, not less coverage.
        groups, shifts: How rows depend on each other, as for `evaluate`.
        key: Chooses the halves. None is a fixed key.
    """
    scores, shares = fitted_scores(routing, x, h, y)
    rows = routing.provenance.rows
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must be a static share between 0 and 1, not {level!r}")
    resamples = (32 if rows <= _MANY_ROWS else 12) if resamples is None else resamples
    keys = jax.random.split(checked_key(key), require_count("resamples", resamples, 2))
    units = independent_units(groups, shifts, rows)
    lengths = np.sort(np.bincount(units))
    if (count := len(lengths)) < FEWEST_UNITS:
        raise ValueError(f"intervals need {FEWEST_UNITS} independent rows or groups, not {count}")

    options, given = frozen_options(routing), {"x": x, "h": h, "y": y}
    refit = {
        "kernel": [without_origin(routing.kernels[name]) for name in given],
        "ridge": [checked_ridge(name, options.ridges[name])[0] for name in given],
        "method": options.method,
        "key": options.seed,
    }
    views = [routing.kernels[name].accept(name, view)[0] for name, view in given.items()]
    size = int(lengths[-(count // 2) :].sum())
    draws, converged = _draw(routing, scores, views, refit, units, keys, count, size)

    from scipy.special import stdtrit

    # A half differs from the whole as the whole differs from the truth, in bias and in variance.
    ratio = (count // 2) / (count - count // 2)
    effective = lengths.sum() ** 2 / np.sum(lengths**2.0)  # a few long groups count as few
    freedom = 1 / (1 / (resamples - 1) + 1 / max(effective - 1, 1))
    width = float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(ratio * (1 + ratio / resamples))
    ends = _ends(routing.summary, draws, ratio, width)
    result = Intervals(
        **vars(ends), draws=draws, converged=converged, rows=jnp.count_nonzero(shares), level=level
    )
    announce(converged, ends.R, lambda: routing.problems() or [_HALF_FAILED])
    return result


_HALF_FAILED = "a fit to half the rows failed; raise the ridge, or bring more rows"


@jax.jit(static_argnums=(6, 7))
def _draw(
    routing: Routing,
    scores: Centered,
    views: list[Array],
    options: dict[str, Any],
    units: Array,
    keys: Array,
    count: int,
    size: int,
) -> tuple[Entries, Array]:
    before, ranks = routing.provenance, (len(routing.sigma), len(routing.tau))
    weights = jnp.ones(before.rows, routing.R.dtype) if before.weights is None else before.weights
    weights = nan_unless(jnp.isfinite(scores.w).all(), weights)
    few = np.arange(0, size, -(-size // _ALIGNING_ROWS))

    def refit(key: Array) -> tuple[Entries, Array]:
        half = gather(jax.random.permutation(key, count)[units] < count // 2, weights, size)
        x, h, y = (view[half.rows] for view in views)
        covariates = take(before.covariates, half.rows)
        again = route(x, h, y, k=ranks, weights=half.weights, covariates=covariates, **options)
        shares = half.weights[few] / half.weights[few].sum()
        w, w_tilde = regress_out(
            jax.tree.leaves(again.scores(h=h[few])), take(covariates, few), shares
        )
        maps = [
            alignment(correlation_matrix(take(old, half.rows[few]), new, shares), *blocks)
            for old, new, *blocks in (
                (scores.w, w, routing.encoder.blocks, again.encoder.blocks),
                (scores.w_tilde, w_tilde, routing.decoder.blocks, again.decoder.blocks),
            )
        ]
        entries = Entries(again.sigma, again.tau, again.principal_angles, carry(again.R, *maps))
        return entries, again.converged

    draws, converged = lax.map(refit, keys)
    return draws, converged.all() & routing.converged


@jax.jit
def _ends(routing: Summary, draws: Entries, ratio: float, width: float) -> Entries:
    sides = jnp.array([-1, 1], routing.R.dtype)

    angles = routing.principal_angles
    squares = jnp.cos(angles) ** 2
    squares -= ratio * ((jnp.cos(draws.principal_angles) ** 2).mean(0) - squares)
    center = lax.atan2(linalg.safe_sqrt(1 - squares), linalg.safe_sqrt(squares))
    margin = width * _deviation(draws.principal_angles) + jnp.abs(center - angles) / 2
    # The spread is about R itself, so modes that mix between halves widen the interval.
    reach = width * linalg.safe_sqrt(((draws.R - routing.R) ** 2).mean(0))
    return Entries(
        _strength_ends(routing.sigma, draws.sigma, ratio, width),
        _strength_ends(routing.tau, draws.tau, ratio, width),
        jnp.clip(center + sides[:, None] * margin, 0, np.pi / 2),
        jnp.clip(routing.R + sides[:, None, None] * reach, -1, 1),
    )


def _strength_ends(fitted: Array, draws: Array, ratio: float, width: float) -> Float[Array, "2 k"]:
    """Bias adds to −log(1 − σ²), and the spread is nearly the same everywhere in artanh σ."""
    fitted, draws = (jnp.minimum(s, 1 - linalg.epsilon(s.dtype)) for s in (fitted, draws))
    information = -jnp.log1p(-(fitted**2))
    bias = ratio * (-jnp.log1p(-(draws**2)).mean(0) - information)
    share = jnp.clip(bias * linalg.safe_reciprocal(information), 0, _MOST_BIAS)
    center = jnp.arccosh(jnp.exp(jnp.maximum(information - bias, 1e-6) / 2))
    margin = width * _deviation(jnp.arctanh(draws))
    # The correction is of first order. Were the rest a geometric series, this would be its sum.
    rest = jnp.abs(jnp.arctanh(fitted) - center) * share / (1 - share)
    high = jnp.minimum(center + rest, jnp.maximum(center, jnp.arctanh(fitted))) + margin
    return jnp.where(fitted == 0, 0, 1) * jnp.tanh(
        jnp.stack([jnp.maximum(center - margin - rest, 0), high])
    )


def _deviation(draws: Array) -> Array:
    return linalg.safe_sqrt(draws.var(0, ddof=1))

"""Parts of the rows to fit on and to test on, which keep dependent rows together."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.inputs.arguments import namespace, require
from rjax.inputs.rows import Rows
from rjax.numerics import random
from rjax.numerics.backend import compiled, evaluate_now, is_traced, scatter, xp

# With fewer, the held-out half has too few orderings to reach p = 0.05 with room to spare.
FEWEST_GROUPS = 10
_SHUFFLED_ROWS = 2**16  # more are split a stretch at a time, so that a streamed file can be too


class Split(NamedTuple):
    """The positions of the rows to fit on and to test on, both rising; and a seed for each step."""

    fitted: Any
    tested: Any
    fit_seed: Any
    test_seed: Any


class HeldOutUnits(NamedTuple):
    """Whether each group is held out, or else each row; how many rows that is; and the seeds."""

    flags: Any
    rows: int
    fit_seed: Any
    test_seed: Any


class Part(NamedTuple):
    """Positions of rows, padded to a static length with rows of weight 0."""

    rows: Array
    weights: Array

    def of(self, rows: Rows) -> Rows:
        return rows.take(self.rows).but(weights=self.weights)


def hold_out(rows: Rows, seed: Any, shifts: bool, share: float) -> tuple[Split, Rows, Rows]:
    """A split of checked rows, and its two parts."""
    split = rows.split
    # Under `jit`, automatic axes do not say whether they split the rows, so those pass.
    if split and split.axes and (split.mesh.abstract_mesh.explicit_axes or not is_traced(rows)):
        raise ValueError(
            "holding rows out would move rows between devices; shard the two parts separately, "
            "and call route on one and evaluate on the other"
        )
    groups = concrete_groups(rows)
    lengths = None if groups is None else np.bincount(groups)
    flags, count, *seeds = draw_held_out(seed, len(rows), lengths, shifts, share)
    order = namespace(flags).argsort(flags if groups is None else flags[groups], stable=True)
    found = Split(order[:-count], order[-count:], *seeds)
    parts = [rows.take(found.fitted), rows.take(found.tested)]
    if rows.weights is not None:
        for place, name in enumerate(("fitted", "held-out")):
            some = evaluate_now(lambda weights: weights.any(), parts[place].weights)
            valid = require(some, f"weights are all zero on the {name} rows")
            parts[place] = parts[place].but(valid=rows.valid & valid)
    return found, parts[0], parts[1]


def draw_held_out(
    seed: Any, rows: int, lengths: np.ndarray | None, shifts: bool, share: float
) -> HeldOutUnits:
    """Split independent rows at random, keep groups of these `lengths` whole, or cut a series."""
    if not isinstance(share, float) or not 0 < share < 1:
        raise ValueError(f"held_out must be a static share between 0 and 1, not {share!r}")
    if lengths is None:
        dealt, count, cause = None, round(rows * share), f"{rows} rows"
    else:
        # Groups are dealt out in order of length, so the parts are alike and their sizes static.
        dealt = np.diff(np.floor(np.arange(len(lengths) + 1) * share + 0.5)) > 0
        count, cause = int(-np.sort(-lengths)[dealt].sum()), f"{rows} rows in {len(lengths)} groups"
    if min(count, rows - count) < 2:
        raise ValueError(f"{cause} cannot be split into two parts of at least 2 rows")

    def draw(seed: Any) -> tuple[Any, ...]:
        seed, *others = random.split(seed, 3)
        if lengths is not None:
            return scatter(
                xp.zeros(len(lengths), bool), _longest_first(seed, lengths), dealt
            ), *others
        if shifts:
            return xp.repeat(np.array([False, True]), np.array([rows - count, count])), *others
        starts, flags = range(0, rows, _SHUFFLED_ROWS), []
        for start, own in zip(
            starts, [seed, *random.split(seed, len(starts) + 1)[2:]], strict=True
        ):
            end = min(start + _SHUFFLED_ROWS, rows)
            chosen = random.permutation(own, end - start)[
                : round(end * share) - round(start * share)
            ]
            flags.append(scatter(xp.zeros(end - start, bool), chosen, True))
        return xp.concatenate(flags), *others

    flags, fit_seed, test_seed = evaluate_now(draw, seed)
    return HeldOutUnits(flags, count, fit_seed, test_seed)


def concrete_groups(rows: Rows) -> np.ndarray | None:
    if is_traced(rows.groups):
        raise ValueError(
            "groups sets the sizes of the split, so it cannot be traced; close over it"
        )
    return rows.groups


def independent_units(groups: np.ndarray | None, shifts: bool, rows: int) -> np.ndarray:
    """For each row, the number of its unit: itself, its group, or one of √N stretches of series."""
    if not shifts:
        return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    places = np.arange(rows) if groups is None else np.argsort(np.argsort(groups, stable=True))
    return places * math.isqrt(rows) // rows


def fold_parts(
    seed: Any, units: np.ndarray, folds: int, shifts: bool, weights: Array
) -> list[tuple[Part, Part]]:
    """For each fold, the other rows and its own. A series is cut into stretches, in order."""
    lengths = np.bincount(units)
    if len(lengths) < folds or len(units) < 2 * folds:
        raise ValueError(
            f"{folds} folds need as many groups and twice as many rows, "
            f"not {len(lengths)} and {len(units)}"
        )
    turns = np.arange(len(lengths))
    if shifts:
        dealt = numbers = turns * folds // len(lengths)
        sizes = np.bincount(dealt, lengths).astype(int)
    else:
        dealt = turns % folds
        sizes = np.bincount(dealt, -np.sort(-lengths)).astype(int)
        numbers = evaluate_now(lambda s: xp.argsort(_longest_first(s, lengths)) % folds, seed)
    own = [numbers[units] == fold for fold in range(folds)]
    most_fitted, most_tested = len(units) - int(sizes.min()), int(sizes.max())
    return [(gather(~m, weights, most_fitted), gather(m, weights, most_tested)) for m in own]


@compiled(2)
def gather(chosen: Array, weights: Array, size: int) -> Part:
    rows = xp.argsort(~chosen, stable=True)[:size]
    return Part(rows, xp.where(chosen[rows], weights[rows], 0))


def _longest_first(seed: Any, lengths: np.ndarray) -> Array:
    return xp.lexsort((random.bits(seed, len(lengths)), xp.asarray(-lengths)))

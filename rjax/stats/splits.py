"""Parts of the rows to fit on and to test on, which keep dependent rows together."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.inputs.arguments import namespace, require
from rjax.inputs.rows import Rows
from rjax.numerics import random
from rjax.numerics.backend import compiled, evaluate_now, is_traced, scatter, take, xp
from rjax.numerics.pytree import pytree, static
from rjax.stats.dependence import Dependence, dependence_in

# With fewer, the held-out half has too few orderings to reach p = 0.05 with room to spare.
FEWEST_GROUPS = 10
TOO_FEW_TO_SWAP = "too few to swap"  # a true `shifts` that the user did not ask for
_TURNS, _GAP = 4, 0.15  # stretches on each side, and the share of one that is left between two
_MOST_STRETCHES = 20
_SHUFFLED_ROWS = 2**16  # more are split a stretch at a time, so that a streamed file can be too


@pytree
class Design:
    """How held-out rows are to be tested, and why.

    Attributes:
        serial, repeats: Whether neighbours were found alike, and how many rows repeat others.
        shifts: Whether the null is by shifts. None leaves that to `serial`, which is traced.
        counted: The rows that count for the test, if not all do.
    """

    serial: Any
    repeats: Any
    shifts: bool | None = static()
    counted: Any = None

    @staticmethod
    def of(shifts: Any, found: Dependence, lengths: np.ndarray | None = None) -> "Design":
        """`lengths` are those of the groups, if there are any."""
        repeats = np.zeros((), np.int32)
        if found.first is not None:
            is_copy = ~_is_first(found.first)
            sizes = 1 if lengths is None else lengths.astype(np.int32)
            repeats = (is_copy.astype(np.int32) * sizes).sum(dtype=np.int32)
        if is_traced(found.serial):
            return Design(found.serial, repeats, None)
        return Design(
            np.asarray(bool(found.serial) or shifts == TOO_FEW_TO_SWAP),
            repeats,
            bool(shifts or found.serial),
        )


class Split(NamedTuple):
    """Where the fitted and the tested rows lie among those given; and a seed for each step."""

    fitted: Any
    tested: Any
    fit_seed: Any
    test_seed: Any
    design: Design


class HeldOutUnits(NamedTuple):
    """Whether each group is held out, or else each row; how many rows that is; and the seeds.

    `used` is False for those that take no part, on either side.
    """

    flags: Any
    rows: int
    fit_seed: Any
    test_seed: Any
    used: Any = None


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
    groups, found = concrete_groups(rows), dependence_in(rows, shifts)
    lengths = None if groups is None else np.bincount(groups)
    flags, count, *seeds, used = held_out_units(seed, len(rows), lengths, shifts, share, found)
    if groups is not None:
        flags, used = flags[groups], None if used is None else used[groups]
    order = namespace(flags).argsort(flags, stable=True)
    sides, layout = [order[:-count], order[-count:]], rows.layout
    if used is not None and is_traced(used):
        used = used.astype(rows.dtype)
        rows = rows.but(weights=used if rows.weights is None else rows.weights * used)
    elif used is not None:
        sides = [side[used[side]] for side in sides]
    parts = [rows.take(side) for side in sides]
    for place, name in enumerate(("fitted", "held-out")):
        valid = require(len(parts[place]) > 1, f"the {name} rows are too few, but for repeats")
        if rows.weights is not None:
            some = evaluate_now(lambda weights: weights.any(), parts[place].weights)
            valid = require(some, f"weights are all zero on the {name} rows")
        parts[place] = parts[place].but(valid=rows.valid & valid)
    if layout is not None:
        sides = [take(layout.places(), side) for side in sides]
    return (
        Split(sides[0], sides[1], seeds[0], seeds[1], Design.of(shifts, found, lengths)),
        parts[0],
        parts[1],
    )


def design_for(groups: Any, shifts: bool, found: Dependence) -> Design:
    """For rows that are all held out. Those that repeat count once in the test."""
    if found.first is None:
        return Design.of(shifts, found)
    is_first, lengths = _is_first(found.first), None
    if groups is not None:
        is_first, lengths = is_first[groups], np.bincount(groups)
    return dataclasses.replace(Design.of(shifts, found, lengths), counted=is_first)


def held_out_units(
    seed: Any, rows: int, lengths: np.ndarray | None, shifts: bool, share: float, found: Dependence
) -> HeldOutUnits:
    """`draw_held_out`, mended for the dependence that was found.

    Alike neighbours go to each side in turn, in stretches with gaps between them. A row that
    repeats is used only if its first copy is fitted and it is too.
    """
    drawn = draw_held_out(seed, rows, lengths, shifts, share)
    flags, used, module = drawn.flags, None, namespace(drawn, found)
    if found.serial is not None:
        tested = np.arange(_TURNS + 1) * drawn.rows // _TURNS
        fitted = np.arange(_TURNS + 1) * (rows - drawn.rows) // _TURNS
        stretch, inside = _stretches(np.stack([np.diff(fitted), np.diff(tested)], 1).ravel())
        flags = module.where(found.serial, stretch % 2 == 1, flags)
        used = module.where(found.serial, inside, True)
    if found.first is not None:
        flags = module.asarray(flags)
        counts = _is_first(found.first) | ~(flags | flags[found.first])
        used = counts if used is None else used & counts
    return drawn._replace(flags=flags, used=used)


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


def by_shifts(rows: Rows, groups: Any, shifts: bool, fewest: int = FEWEST_GROUPS) -> Any:
    """Whether the rows are series: `shifts`, or `TOO_FEW_TO_SWAP` if their sequences are."""
    is_few = groups is None and 0 < rows.group_count < fewest
    return TOO_FEW_TO_SWAP if is_few and not shifts else bool(shifts)


def concrete_groups(rows: Rows) -> np.ndarray | None:
    if is_traced(rows.groups):
        raise ValueError(
            "groups sets the sizes of the split, so it cannot be traced; close over it"
        )
    return rows.groups


def independent_units(groups: np.ndarray | None, shifts: bool, rows: int, found: Dependence) -> Any:
    """For each row, the number of its unit: itself, its group, or a stretch of a series.

    Repeats share a unit. The numbers are below `rows`, and leave none out unless they are traced.
    """
    places = np.arange(rows)
    if shifts:
        places = places if groups is None else np.argsort(np.argsort(groups, stable=True))
        return places * math.isqrt(rows) // rows
    module = namespace(found)
    units = places if groups is None else groups
    if found.first is not None:
        units = found.first[units]
    if found.serial is not None:
        # Fewer than for a series, since their ends cut through sequences of unknown length.
        ranks = module.cumsum(units == places)
        count = min(math.isqrt(rows), _MOST_STRETCHES)
        units = module.where(found.serial, (ranks[units] - 1) // -(-ranks[-1] // count), units)
    return units if is_traced(units) else np.unique(units, return_inverse=True)[1]


def fold_parts(
    seed: Any, rows: Rows, folds: int, shifts: bool, found: Dependence
) -> list[tuple[Part, Part]]:
    """For each fold, the other rows and its own. A series is cut into stretches, in order."""
    groups = concrete_groups(rows)
    units = independent_units(groups, shifts, len(rows), Dependence())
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
    module, used, counts = namespace(numbers, found), np.ones(len(lengths), bool), True
    if found.serial is not None:
        count = folds * max(2, -(-2 * _TURNS // folds))
        stretch, inside = _stretches(np.diff(np.arange(count + 1) * len(rows) // count))
        numbers = module.where(found.serial, stretch % folds, numbers)
        used = module.where(found.serial, inside, True)
    if found.first is not None:
        numbers, counts = module.asarray(numbers)[found.first], found.first == turns
    sides = [((numbers != fold) & used, (numbers == fold) & used & counts) for fold in range(folds)]
    sides = [[side[units] for side in pair] for pair in sides]
    most = len(units) - int(sizes.min()), int(sizes.max())
    most = most if is_traced(sides) else np.max(np.sum(sides, -1), 0).tolist()
    weights = xp.ones(len(rows), rows.dtype) if rows.weights is None else rows.weights
    return [(gather(a, weights, most[0]), gather(b, weights, most[1])) for a, b in sides]


def _is_first(first: Any) -> Any:
    return first == np.arange(len(first), dtype=first.dtype)


def _stretches(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's stretch, and whether it is clear of the gaps between one stretch and the next."""
    stretch = np.repeat(np.arange(len(lengths)), lengths)
    place = (np.arange(len(stretch)) - (np.cumsum(lengths) - lengths)[stretch] + 0.5) / lengths[
        stretch
    ]
    early, late = (
        (place < _GAP / 2) & (stretch > 0),
        (place > 1 - _GAP / 2) & (stretch < len(lengths) - 1),
    )
    return stretch, ~early & ~late


@compiled(2)
def gather(chosen: Array, weights: Array, size: int) -> Part:
    rows = xp.argsort(~chosen, stable=True)[:size]
    return Part(rows, xp.where(chosen[rows], weights[rows], 0))


def _longest_first(seed: Any, lengths: np.ndarray) -> Array:
    return xp.lexsort((random.bits(seed, len(lengths)), xp.asarray(-lengths)))

"""Figures from sums over held-out rows, with intervals from leaving out one block at a time."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rjax.numerics.devices import (
    Tensor,
    beside,
    in_float64,
    kept_where,
    library_of,
    sum_by,
    to_host,
)

BLOCKS = 64
FEWEST_BLOCKS = 4
_EXAMPLES = 3


class Estimate(float):
    """A number with its interval, `low` to `high`. Those are NaN if the rows are too few."""

    low: float
    high: float

    def __new__(
        cls, value: float = math.nan, low: float = math.nan, high: float = math.nan
    ) -> Self:
        self = super().__new__(cls, value)
        self.low, self.high = float(low), float(high)
        return self

    def __repr__(self) -> str:
        ends = "" if math.isnan(self.low) else f" ({self.low:z.3f} to {self.high:z.3f})"
        return f"{self:z.3f}{ends}"

    def from_one(self) -> "Estimate":
        return Estimate(1 - self, 1 - self.high, 1 - self.low)

    def within(self, least: float, most: float) -> "Estimate":
        return Estimate(*np.clip([self, self.low, self.high], least, most))

    def columns(self, name: str) -> dict[str, float]:
        return {name: float(self), f"{name}_low": self.low, f"{name}_high": self.high}


class Extreme(NamedTuple):
    """A row that scores high or low on a mode, or on which an edge or a cell of a map does most."""

    sequence: int
    position: int
    score: float


class Largest(NamedTuple):
    """For each of many things, the rows where it is largest in size, at most one of a sequence."""

    scores: Tensor
    sequences: Tensor
    positions: Tensor

    @staticmethod
    def of(values: Tensor, index: np.ndarray, places: np.ndarray) -> "Largest":
        """Take (sequences, rows, things), with the sequences' numbers and the rows' places."""
        xp = library_of(values)
        rows = xp.argmax(xp.abs(values), axis=1)
        sequences = xp.broadcast_to(beside(index[:, None], values), rows.shape)
        scores = xp.take_along_axis(values, rows[:, None], axis=1)[:, 0]
        return Largest(scores, sequences, xp.take_along_axis(beside(places, values), rows, axis=1))

    def joined(self, *others: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return a plain tuple, as a journal stores it."""
        xp, like = library_of(self.scores), self.scores
        every = [
            xp.concat([beside(a, like) for a in each]) for each in zip(*others, self, strict=True)
        ]
        order = xp.argsort(-xp.abs(every[0]), axis=0, stable=True)[:_EXAMPLES]
        return tuple(xp.take_along_axis(each, order, axis=0) for each in every)

    def on_host(self, unit: float) -> np.ndarray:
        """Return (things, examples, 3), with the scores times `unit`, for `extremes_in`."""
        sequences, positions, scores = map(to_host, (self.sequences, self.positions, self.scores))
        return np.stack([sequences.T, positions.T, scores.T * unit], -1)


def extremes_in(table: np.ndarray) -> list[Extreme]:
    return [Extreme(int(row), int(place), score) for row, place, score in table.tolist() if score]


class Sums:
    """Named totals for each block, on the device of the rows. They do not grow with the rows."""

    def __init__(self, totals: dict[Hashable, Tensor] | None = None) -> None:
        self.totals = {} if totals is None else totals

    def add(
        self,
        name: Hashable,
        values: Tensor,
        real: np.ndarray,
        blocks: np.ndarray,
        count: int = BLOCKS,
    ) -> None:
        """Add (sequences, rows, ...) where they are `real`. Block −1 does not count."""
        sums = library_of(values).sum(kept_where(real, in_float64(values)), axis=1)
        self.merge(Sums({name: sum_by(blocks % (count + 1), sums, count + 1)[:count]}))

    def merge(self, other: "Sums") -> None:
        for name, new in other.totals.items():
            if isinstance(new, tuple):
                self.totals[name] = Largest(*new).joined(*filter(None, [self.totals.get(name)]))
            elif name not in self.totals:
                self.totals[name] = new
            elif isinstance(new, list):
                self.totals[name] = self.totals[name] + new
            else:
                self.totals[name] = new + beside(self.totals[name], new)

    def keep(self, name: Hashable, numbers: np.ndarray, values: Tensor) -> None:
        """Keep the rows of (sequences, rows, ...) that have a number in a sample."""
        flat, is_kept = values.reshape(numbers.size, -1), numbers.ravel() >= 0
        rows = flat[beside(np.flatnonzero(is_kept), flat)]
        self.merge(Sums({name: [(numbers.ravel()[is_kept], rows)]}))

    def kept(self, name: Hashable, like: Tensor) -> Tensor:
        """Return all the rows of a sample in the order of their numbers, on a device."""
        numbers, parts = zip(*self.totals[name], strict=True)
        rows = library_of(like).concat([beside(part, like) for part in parts])
        return rows[beside(np.argsort(np.concatenate(numbers)), like)]

    def by_block(self, name: Hashable) -> np.ndarray:
        self.totals[name] = to_host(self.totals[name]).astype(float, copy=False)
        return self.totals[name]

    def total(self, name: Hashable) -> float:
        return float(self.by_block(name).sum())

    def ratio(
        self, above: Hashable, below: Hashable, level: float, chosen: slice = slice(None)
    ) -> Estimate:
        """Return the ratio of two totals that cannot be negative, over the `chosen` blocks."""
        return self.share(above, below, level, chosen).within(0, math.inf)

    def share(
        self, above: Hashable, below: Hashable, level: float, chosen: slice = slice(None)
    ) -> Estimate:
        parts = np.array([self.by_block(name)[chosen] for name in (above, below)])
        return jackknife(np.divide, parts, level)


def jackknife(function: Callable[..., Any], parts: np.ndarray, level: float) -> Estimate:
    """Return a function of totals, (terms, blocks), with Student's interval on their jackknife.

    It is NaN if the last total is 0, and the blocks that count are those where it is not.
    """
    whole, count = parts.sum(1, keepdims=True), np.count_nonzero(parts[-1])
    if not count:
        return Estimate()
    with np.errstate(all="ignore"):
        value, without = function(*whole)[0], function(*(whole - parts[:, parts.any(0)]))
    if count < FEWEST_BLOCKS:
        return Estimate(value)
    margin = student(level, int(count) - 1) * math.sqrt((len(without) - 1) * without.var())
    return with_margin(value, margin)


def shares_of(parts: np.ndarray, wholes: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return many ratios of totals, whose blocks come first, and the jackknife's margins."""
    counted = wholes.reshape(len(wholes), -1).any(1) | parts.reshape(len(parts), -1).any(1)
    parts, wholes, count = parts[counted], wholes[counted], int(counted.sum())
    with np.errstate(all="ignore"):
        shares = parts.sum(0) / wholes.sum(0)
        if count < FEWEST_BLOCKS:
            return shares, shares * math.nan
        without = (parts.sum(0) - parts) / (wholes.sum(0) - wholes)
        return shares, student(level, count - 1) * np.sqrt((count - 1) * without.var(0))


def with_margin(value: float, margin: float) -> Estimate:
    return Estimate(value, value - margin, value + margin)


def student(level: float, degrees: float) -> float:
    """Return how many standard errors an interval reaches to each side."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, (1 + level) / 2))


def checked_level(level: Any) -> float:
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must be a share between 0 and 1, not {level!r}")
    return level

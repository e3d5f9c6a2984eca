"""Figures from sums over held-out rows, with intervals from leaving out one block at a time."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

BLOCKS = 64
_FEWEST_BLOCKS = 4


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


class Sums:
    """Named totals for each block. Their size does not depend on the number of rows."""

    def __init__(self, totals: dict[Hashable, np.ndarray] | None = None) -> None:
        self.totals = {} if totals is None else totals

    def add(self, name: Hashable, values: Any, blocks: np.ndarray) -> None:
        """A block of −1 marks a row that does not count."""
        counts = blocks >= 0
        own = np.broadcast_to(np.asarray(values, float), blocks.shape)[counts]
        self.totals[name] = self.totals.get(name, 0) + np.bincount(blocks[counts], own, BLOCKS)

    def total(self, name: Hashable) -> float:
        return float(self.totals[name].sum())

    def ratio(
        self, above: Hashable, below: Hashable, level: float, chosen: slice = slice(None)
    ) -> Estimate:
        """Of two totals that cannot be negative, over the `chosen` blocks."""
        return self.estimate(np.divide, [above, below], level, chosen).within(0, math.inf)

    def estimate(
        self,
        function: Callable[..., Any],
        names: Sequence[Hashable],
        level: float,
        chosen: slice = slice(None),
    ) -> Estimate:
        """A function of some totals, with Student's interval on the jackknife's variance.

        It is NaN if the last total is 0, and the blocks that count are those where it is not.
        """
        from scipy.special import stdtrit

        parts = np.array([self.totals[name][chosen] for name in names])
        whole, count = parts.sum(1, keepdims=True), np.count_nonzero(parts[-1])
        if not count:
            return Estimate()
        with np.errstate(all="ignore"):
            value, without = function(*whole)[0], function(*(whole - parts[:, parts.any(0)]))
        if count < _FEWEST_BLOCKS:
            return Estimate(value)
        margin = stdtrit(count - 1, (1 + level) / 2) * math.sqrt((len(without) - 1) * without.var())
        return Estimate(value, value - margin, value + margin)


def checked_level(level: Any) -> float:
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must be a share between 0 and 1, not {level!r}")
    return level

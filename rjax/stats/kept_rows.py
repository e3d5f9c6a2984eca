"""The rows of a stream that are kept for a permutation test.

Which they are depends on their places and groups alone, so the test keeps its level.
"""

import numpy as np
from jax import Array

from rjax.routing.streaming.batches import Rows, select
from rjax.routing.streaming.reservoir import lots

_FEWEST_GROUPS = 64  # rather than keep fewer, long groups are cut short


class KeptRows:
    """At most `capacity` rows: the groups with the lowest lots, each from its start.

    Without groups, each row is a group of its own, and a `series` is one group.
    """

    def __init__(self, capacity: int, seed: Array | np.ndarray, *, series: bool) -> None:
        self.capacity, self.seed, self.series = capacity, seed, series
        self.seen = self.present = 0
        self._parts: list[Rows] = []
        self._held = 0
        self._worst, self._longest = np.iinfo(np.uint64).max, capacity

    def add(self, rows: Rows, groups: np.ndarray | None) -> None:
        places = self.seen + np.arange(len(rows["weights"]))
        if groups is None:
            rows = rows | {"lot": lots(places * (not self.series), self.seed)}
        elif (missing := np.flatnonzero(groups != groups)).size:
            raise ValueError(f"groups has NaN in row {missing[0]}")
        else:
            rows = rows | {"lot": lots(groups, self.seed), "groups": groups}
        live = rows["weights"] > 0
        self.seen, self.present = self.seen + len(places), self.present + int(live.sum())
        if (chosen := live & (rows["lot"] <= self._worst)).any():
            self._parts.append(select(rows, chosen))
            self._held += int(chosen.sum())
        if self._held > 2 * self.capacity:
            self._thin()

    def result(self) -> tuple[Rows, np.ndarray | None]:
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

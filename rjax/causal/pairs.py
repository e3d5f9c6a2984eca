"""Swaps between held-out sequences: who takes from whom, and what that does to Y in one batch."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np

from rjax.causal.estimates import BLOCKS, Sums
from rjax.causal.variables import Variable
from rjax.numerics.devices import Tensor, kept_where, take_rows
from rjax.routing.metric import Metric, by_row, squared_norms
from rjax.sites import edits
from rjax.sites.model import Model, Part, Run
from rjax.sites.positions import Positions, Window


class Pairing(NamedTuple):
    """Sequences in the order to run them, each with its donor and its block of the jackknife."""

    bases: np.ndarray
    donors: np.ndarray
    blocks: np.ndarray

    @staticmethod
    def drawn(
        index: np.ndarray, units: np.ndarray, lengths: np.ndarray, generator: np.random.Generator
    ) -> "Pairing":
        """Let units swap in rings. Each ring is in one block, so blocks are independent."""
        order = np.argsort(units[index], stable=True)
        members = np.split(index[order], np.flatnonzero(np.diff(units[index][order])) + 1)
        members = [members[place] for place in generator.permutation(len(members))]
        count, rings = len(members) // max(2, len(members) // BLOCKS), []
        for number, ring in enumerate(np.array_split(np.arange(len(members)), count)):
            bases = [members[place] for place in ring]
            others = zip(np.roll(ring, 1), bases, strict=True)
            donors = np.concatenate(
                [np.resize(members[other], len(each)) for other, each in others]
            )
            # The first of each unit, then the second: so a donor is in its base's batch.
            turns = np.argsort(
                np.concatenate([np.arange(len(each)) for each in bases]), stable=True
            )
            table = np.stack([np.concatenate(bases), donors, np.full_like(donors, number % BLOCKS)])
            rings.append(table[:, turns])
        rings.sort(key=lambda ring: -lengths[ring[0]].max())
        return Pairing(*np.hstack(rings))

    def run(self, model: Model, part: Part, metric: Metric) -> "Pairs":
        """Run one batch. Sequences that are there only as donors take from themselves."""
        index, own_part = part.sequences, slice(part.start, part.stop)
        order, count = np.argsort(index), part.stop - part.start
        partners, blocks = np.arange(len(index)), np.full(len(index), -1)
        partners[:count] = order[np.searchsorted(index[order], self.donors[own_part])]
        blocks[:count] = self.blocks[own_part]
        return Pairs(model.run(index), metric, partners, blocks)


@dataclasses.dataclass(eq=False)
class Pairs:
    """A run in which each sequence has a donor.

    Attributes:
        partners: For each sequence, the place of its donor in this batch.
        blocks: Its block, or −1 if it does not count.
        counterfactuals: Those that have been run for this batch, by variable.
    """

    run: Run
    metric: Metric
    partners: np.ndarray
    blocks: np.ndarray
    counterfactuals: dict[str, Run] = dataclasses.field(default_factory=dict)

    def without_first(self, count: int) -> Self:
        """Return the batch with its first sequences no longer counted."""
        if count <= 0:
            return self
        return dataclasses.replace(
            self, blocks=np.where(np.arange(len(self.blocks)) < count, -1, self.blocks)
        )

    def sources(self, site: str) -> np.ndarray:
        return self.run.window_of(site).sources(self.partners)

    def differences(self, site: str) -> Tensor:
        """Return h′ − h."""
        return take_rows(self.run.rows(site), self.sources(site)) - self.run.rows(site)

    @functools.cached_property
    def points(self) -> Tensor:
        """The rows of Y, where the metric is the plain distance."""
        return self.metric.points(self.real_rows(self.run.finite_y()))

    def real_rows(self, y: Tensor) -> Tensor:
        return kept_where(self.run.y_window.real, y)

    def changed(self, site: str, change: Tensor) -> Tensor:
        """Return Y with a change added to a site."""
        y = self.run.edited({site: edits.add(change)}).finite_y(" after a swap")
        return self.real_rows(y) if isinstance(y, np.ndarray) else y  # NumPy warns of its padding

    def step(self, site: str, change: Tensor) -> Tensor:
        """Return how a change to a site moves the `points`."""
        return self.metric.points(self.changed(site, change)) - self.points

    def effect(self, site: str, change: Tensor) -> Tensor:
        """Return the squared length of that step."""
        return self.metric.distances(self.points, self.changed(site, change))

    def whole_step(self, site: str) -> Tensor:
        """Return the step when all of a site is the donor's."""
        if self.run.model.carries_all(site):
            return self._donors_points - self.points
        return self.step(site, self.differences(site))

    def whole_effect(self, site: str) -> Tensor:
        if self.run.model.carries_all(site):
            return self.unrelated
        return self.effect(site, self.differences(site))

    @functools.cached_property
    def unrelated(self) -> Tensor:
        """How far each row of Y moves if the whole input is the donor's."""
        return by_row(lambda new, old: squared_norms(new - old), self._donors_points, self.points)

    @property
    def _donors_points(self) -> Tensor:
        run, sources = self.run, self.run.y_window.sources(self.partners)
        if not run.model.readout.takes_rows:
            return take_rows(self.points, sources)
        width = sources.shape[1]
        sources = np.arange(len(sources))[:, None] * width + sources % width
        return self.metric.points(self.real_rows(take_rows(self._donors_outputs, sources)))

    @functools.cached_property
    def _donors_outputs(self) -> Tensor:
        """The donors' outputs, read as each base reads its own."""
        return self.run.model.run(self.run.index[self.partners], (), rows=self.run.index).y

    def add(
        self, sums: Sums, name: Hashable, values: Tensor, real: np.ndarray | None = None
    ) -> None:
        """Add values for each row to the totals, where the rows are `real` or else are Y's."""
        sums.add(name, values, self.run.y_window.real if real is None else real, self.blocks)


class Sample:
    """At most so many of the paired sequences' rows at some `positions`, chosen at random.

    Attributes:
        blocks: That of each row.
    """

    def __init__(
        self, positions: Positions, pairing: Pairing, most: int, generator: np.random.Generator
    ) -> None:
        self.positions, self._place = positions, np.zeros(len(positions.real), int)
        self._place[pairing.bases] = np.arange(len(pairing.bases))
        self._bases, self._partners = pairing.bases, self._place[pairing.donors]
        self._window = positions.window(pairing.bases, trimmed=True)
        chosen = np.sort(generator.permutation(np.flatnonzero(self._window.real))[:most])
        self._rows = np.unravel_index(chosen, self._window.real.shape)
        self._numbers = np.full((len(pairing.bases), positions.real.shape[1]), -1)
        self._numbers[self._rows] = np.arange(len(chosen))
        self.blocks = pairing.blocks[self._rows[0]]

    def numbers(self, pairs: Pairs) -> np.ndarray:
        """Return the number of each row of a batch, or −1."""
        width = pairs.run.window(self.positions).real.shape[1]
        found = self._numbers[self._place[pairs.run.index], :width]
        return np.where(pairs.blocks[:, None] < 0, -1, found)

    def places(self) -> np.ndarray:
        """Return how far along its sequence each row is, and whether it is at either end."""
        ranks, last = self._rows[1], self._window.real.sum(1)[self._rows[0]] - 1
        return np.stack([ranks / last.clip(1), ranks == 0, ranks == last], 1)

    def values_of(self, variable: Variable, positions: Positions) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns of base and donor, for a variable of a site at these `positions`.

        If those are not the sample's, and it varies along them, that is its last and mean value.
        """
        bases, donors = self._rows[0], self._partners[self._rows[0]]
        if variable.positions > 1 and positions is self.positions:
            sources = self._window.sources(self._partners)[self._rows]
            places = self._window.places[self._rows], self._window.places.ravel()[sources]
            return self._at(variable, bases, places[0]), self._at(variable, donors, places[1])

        def summary(sequences: np.ndarray) -> np.ndarray:
            if variable.positions == 1:
                return self._at(variable, sequences, 0 * sequences)
            distinct, back = np.unique(sequences, return_inverse=True)
            window = positions.window(self._bases[distinct], trimmed=True)
            columns, counts = variable.columns(window), window.real.sum(1)
            last = columns[np.arange(len(columns)), counts - 1]
            return np.hstack([last, columns.sum(1) / counts[:, None]])[back]

        return summary(bases), summary(donors)

    def both_known(self, variable: Variable, positions: Positions) -> np.ndarray:
        """Return where base and donor have a value. A mean over a site's rows always does."""
        if variable.known is None or (variable.positions > 1 and positions is not self.positions):
            return np.ones(len(self.blocks), bool)
        known = variable.is_known(self._window)
        return (known & known.ravel()[self._window.sources(self._partners)])[self._rows]

    def _at(self, variable: Variable, sequences: np.ndarray, places: np.ndarray) -> np.ndarray:
        places, real = places[:, None], np.ones((len(places), 1), bool)
        return variable.columns(Window(self._bases[sequences], places, places, real))[:, 0]

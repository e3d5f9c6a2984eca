"""Swaps between held-out sequences: who takes from whom, and what that does to Y in one batch."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np

from rjax.causal.estimates import BLOCKS, Sums
from rjax.numerics.devices import Tensor, kept_where, library_of, take_rows, to_host
from rjax.routing.metric import Metric
from rjax.sites import edits
from rjax.sites.model import Model, Part, Run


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
    """

    run: Run
    metric: Metric
    partners: np.ndarray
    blocks: np.ndarray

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

    def changed(self, site: str, change: Tensor) -> Tensor:
        """Return Y with a change added to a site."""
        return self.run.edited({site: edits.add(change)}).y

    def effect(self, site: str, change: Tensor) -> Tensor:
        """Return how far a change to a site moves each row of Y."""
        return self.finite(self.metric.distances(self.run.y, self.changed(site, change)))

    @functools.cached_property
    def unrelated(self) -> Tensor:
        """How far each row of Y moves if the whole input is the donor's."""
        run, window = self.run, self.run.y_window
        y, sources = run.finite_y(), window.sources(self.partners)
        if not run.model.readout.takes_rows:
            return self.metric.distances(y, take_rows(y, sources))
        # The donor's output, read as the base reads its own.
        other = run.model.run(run.index[self.partners], (), rows=run.index).y
        width = sources.shape[1]
        sources = np.arange(len(sources))[:, None] * width + sources % width
        return self.metric.distances(y, take_rows(other, sources))

    def finite(self, distances: Tensor) -> Tensor:
        xp = library_of(distances)
        if not to_host(xp.all(xp.isfinite(kept_where(self.run.y_window.real, distances)))):
            raise ValueError(
                "the output has NaN or infinity after a swap; check downstream, or the model"
            )
        return distances

    def add(
        self, sums: Sums, name: Hashable, values: Tensor, real: np.ndarray | None = None
    ) -> None:
        """Add values for each row to the totals, where the rows are `real` or else are Y's."""
        sums.add(name, values, self.run.y_window.real if real is None else real, self.blocks)

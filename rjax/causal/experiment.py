"""Which sequences are fitted and which are tested, and from which other row each swap takes."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.distances import Metric
from rjax.causal.estimates import BLOCKS
from rjax.causal.networks import Network, Run, require_finite
from rjax.causal.variables import Probes, Swap, Variable, joint_moments
from rjax.inputs.arguments import seed_from
from rjax.inputs.categories import group_codes
from rjax.inputs.rows import checked_rows
from rjax.inputs.views import NUMBERS
from rjax.kernels.gradients import Gradients
from rjax.numerics import backend
from rjax.solvers import moments
from rjax.solvers.moments import Moments
from rjax.stats.dependence import Dependence, dependence_in
from rjax.stats.splits import held_out_units

_STRETCHES = 32  # of the tested rows of a series
_MOST_UNSEEN = 0.1
_METRIC_ROWS = 8192
_FEWEST_UNITS = 8


class Batch(NamedTuple):
    """A run on some sequences, in which each row has a source in another sequence.

    Attributes:
        real: (sequences, positions).
        partners: For each sequence, the place in this batch of its source.
        sources, blocks: For each row; the block is −1 for padding.
        y_sources, y_blocks: The same for each row of Y.
    """

    run: Run
    sequences: np.ndarray
    real: np.ndarray
    partners: np.ndarray
    sources: np.ndarray
    blocks: np.ndarray
    y_sources: np.ndarray
    y_blocks: np.ndarray

    def differences(self, layer: str) -> np.ndarray:
        """h′ − h."""
        return self.run.states[layer][self.sources] - self.run.states[layer]

    def change(self, layer: str, swap: Swap) -> np.ndarray:
        return self.differences(layer) @ swap.read @ swap.write

    def changed(self, layer: str, change: np.ndarray, *, logits: bool) -> np.ndarray:
        y = self.run.changed(layer, change)
        require_finite(y, self.y_blocks >= 0, logits=logits, when=" after a swap")
        return y

    def unrelated(self, metric: Metric) -> np.ndarray:
        """How far each row of Y moves if the whole input is that of its source."""
        y, each = self.run.y, len(self.run.y) // len(self.sequences)
        if (other := self.run.y_for(self.partners)) is None:
            return metric(y, y, self.y_blocks >= 0, self.y_sources)
        sources = np.arange(len(y)) // each * each + self.y_sources % each
        return metric(y, other, self.y_blocks >= 0, sources)

    def given(self, variable: Variable) -> np.ndarray:
        return variable.given(self.sequences, self.run.positions)

    def swapped(self, variable: Variable) -> np.ndarray:
        """The values at the sources, in the shape given."""
        own = self.given(variable)
        if variable.axes == 1:
            return own[self.partners]
        return own.reshape(self.real.size, -1)[self.sources].reshape(own.shape)


class Experiment:
    """A split of the sequences that keeps groups, repeats and alike neighbours on one side.

    Attributes:
        fitted, tested: The numbers of the sequences, in a random order.
        units: For each sequence, a number that it shares with those it depends on.
        serial: Whether neighbours were found alike, and so split by stretches.
    """

    def __init__(
        self,
        network: Network,
        variables: Mapping[str, Variable],
        groups: Any,
        held_out: float,
        key: Any,
    ) -> None:
        self.network, self.variables = network, variables
        self.real = network.real.reshape(len(network.real), -1)
        live, seed = np.flatnonzero(self.real.any(1)), np.asarray(seed_from(key))
        self._seed = seed.tolist()
        codes = None if groups is None else group_codes(groups, len(self.real))[0][live]
        with backend.host():
            views = dict.fromkeys("xh", network.summary[live])
            rows = checked_rows(views, dict.fromkeys(views, NUMBERS), to_fit=False)
            if codes is not None:
                codes, count, _ = group_codes(codes, len(live))
                rows = rows.but(groups=codes, group_count=count)
            found = dependence_in(rows, False)
            fitted, tested = _split(live, codes, found, seed, held_out)
            if found.serial and self._has_new_categories(fitted, tested):
                found = found._replace(serial=None)  # a table in order, rather than a series
                fitted, tested = _split(live, codes, found, seed, held_out)

        self.serial, self.units = bool(found.serial), np.arange(len(self.real))
        if codes is not None:
            self.units[live] = codes
        elif self.serial:
            for side in (fitted, tested):
                self.units[side] = np.arange(len(side)) * _STRETCHES // len(side)
        if (fewest := min(len(np.unique(self.units[side])) for side in (fitted, tested))) < 2:
            raise ValueError(
                "a swap needs two independent rows, sequences or groups on each side of the "
                f"split, and one side has {fewest}; bring more, or cut long sequences into parts"
            )
        self.fitted, self.tested = (self.generator(0).permutation(s) for s in (fitted, tested))

    def generator(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([purpose, *self._seed])

    def on(self, network: Network) -> "Experiment":
        """The same split and pairs, for another network."""
        if network.real.shape != self.network.real.shape or network.layers != self.network.layers:
            raise ValueError("untrained must have the same layers and rows as the network")
        other = copy.copy(self)
        other.network = network
        return other

    def first(self, positions: int) -> np.ndarray:
        """As many of the tested sequences as have this many positions, but enough for intervals."""
        count = np.searchsorted(np.cumsum(self.network.lengths[self.tested]), positions, "right")
        firsts = np.sort(np.unique(self.units[self.tested], return_index=True)[1])
        return self.tested[: max(count, firsts[:_FEWEST_UNITS][-1] + 1)]

    def runs(self, index: np.ndarray) -> Iterator[tuple[np.ndarray, Run]]:
        return ((part, self.network.run(part)) for part in self.network.parts(index))

    def metric(self, request: Gradients) -> Metric:
        """The default is fitted to the first of the fitted rows."""
        parts, is_fitted = [], request.metric == "covariance"
        for index, run in self.runs(self.fitted if is_fitted else self.fitted[:2]):
            counted = self.network.counted(index, run)
            require_finite(run.y, counted, logits=request.metric == "logits")
            parts.append(run.y[counted])
            if run.y.shape[1] > _METRIC_ROWS or sum(map(len, parts)) >= _METRIC_ROWS:
                break
        return Metric.of(request, np.concatenate(parts))

    def real_in(self, index: np.ndarray, run: Run) -> np.ndarray:
        return self.real[index, : run.positions]

    def columns(self, index: np.ndarray, real: np.ndarray) -> dict[str, np.ndarray]:
        return {name: own.columns(index, real) for name, own in self.variables.items()}

    def probes(self) -> dict[str, Probes]:
        """For each layer, from one pass over the fitted sequences."""
        totals: dict[str, Moments] = {}
        for index, run in self.runs(self.fitted) if self.variables else ():
            self.add_moments(totals, index, run)
        return self.solved(totals)

    def add_moments(self, totals: dict[str, Moments], index: np.ndarray, run: Run) -> None:
        """Those of each layer with the variables."""
        real = self.real_in(index, run)
        columns = list(self.columns(index, real).values())

        def added(layer: str) -> Moments:
            own = joint_moments(run.states[layer], columns, real.ravel())
            return moments.merge(totals[layer], own) if layer in totals else own

        with backend.host():
            totals |= zip(run.states, backend.in_parallel(added, list(run.states)), strict=True)

    def solved(self, totals: Mapping[str, Moments]) -> dict[str, Probes]:
        some = self.fitted[:1]
        widths = {name: own.shape[1] for name, own in self.columns(some, self.real[some]).items()}
        return {layer: Probes(sums, widths) for layer, sums in totals.items() if widths}

    def plans(
        self, index: np.ndarray, generator: np.random.Generator, most: int | None = None
    ) -> Iterator[np.ndarray]:
        """For each batch of at `most` sequences: those, their sources, and their blocks.

        Units swap in small rings. Each ring is in one block, so blocks are independent.
        """
        lengths, order = self.network.lengths, np.argsort(self.units[index], stable=True)
        units = np.split(index[order], np.flatnonzero(np.diff(self.units[index][order])) + 1)
        units = [units[place] for place in generator.permutation(len(units))]
        most = most or len(index)
        room = min(most, self.network.batch // lengths.max()) * len(units) // len(index)
        count = len(units) // max(2, min(len(units) // BLOCKS, room // 2))
        rings = []
        for number, ring in enumerate(np.array_split(np.arange(len(units)), count)):
            own, others = [units[place] for place in ring], np.roll(ring, 1)
            taken = [np.resize(units[o], len(each)) for each, o in zip(own, others, strict=True)]
            both = np.concatenate(own), np.concatenate(taken)
            rings.append(np.stack([*both, np.full_like(both[0], number % BLOCKS)]))
        rings.sort(key=lambda ring: -lengths[ring[0]].max())
        pending: list[np.ndarray] = []
        for ring in rings:
            size = sum(each.shape[1] for each in (*pending, ring))
            if pending and (
                size > most or size * lengths[pending[0][0]].max() > self.network.batch
            ):
                yield np.hstack(pending)
                pending = []
            pending.append(ring)
        yield np.hstack(pending)

    def batches(self) -> Iterator[Batch]:
        """Of all the tested sequences."""
        return map(self.batch, self.plans(self.tested, self.generator(1)))

    def batch(self, plan: np.ndarray) -> Batch:
        (index, taken, blocks), order = plan, np.argsort(plan[0])
        partners, run = order[np.searchsorted(index[order], taken)], self.network.run(index)
        real = self.real_in(index, run)
        # Sequences of unlike length are stretched onto each other, so first and last rows match.
        last, places = real.sum(1, keepdims=True) - 1, np.argsort(~real, 1, stable=True)
        ranks = np.rint((real.cumsum(1) - 1).clip(0) * last[partners] / np.maximum(last, 1))
        positions = np.take_along_axis(places[partners], ranks.astype(int), 1)
        own = np.arange(real.size).reshape(real.shape)
        sources = np.where(real, own[partners, :1] + positions, own).ravel()
        by_row = np.where(real, blocks[:, None], -1).ravel()
        of_y = (partners, blocks) if run.y_shape[0] == len(index) else (sources, by_row)
        return Batch(run, index, real, partners, sources, by_row, *of_y)

    def _has_new_categories(self, fitted: np.ndarray, tested: np.ndarray) -> bool:
        coded = (each.values for each in self.variables.values() if each.categories is not None)
        return any(np.isin(v[tested], v[fitted], invert=True).mean() > _MOST_UNSEEN for v in coded)


def _split(
    live: np.ndarray, codes: Any, found: Dependence, seed: Any, share: float
) -> tuple[np.ndarray, np.ndarray]:
    lengths = None if codes is None else np.bincount(codes)
    drawn = held_out_units(seed, len(live), lengths, False, share, found)
    flags, used = drawn.flags, np.ones_like(drawn.flags) if drawn.used is None else drawn.used
    flags, used = (flags, used) if codes is None else (flags[codes], used[codes])
    return live[~flags & used], live[flags & used]

"""Finding a circuit.

1. On the held-out pairs, regress each source's change on those of the variables.
2. On the others, score each edge by g·Δ, and split that by the regression.
3. On the held-out pairs, run ever more of the largest edges, until they are faithful.
4. Route the largest of those.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal import decoder
from rjax.causal.carrying import Carrying, Paired, have_moved
from rjax.causal.changes import Changes, along
from rjax.causal.circuits import Circuit, Edges
from rjax.causal.estimates import BLOCKS, Estimate, Largest, Sums, shares_of, with_margin
from rjax.causal.stretches import Stretches
from rjax.kernels.dot import Linear
from rjax.numerics import devices
from rjax.numerics.devices import Tensor, beside, library_of, product, to_host
from rjax.routing.diagnostics import unannounced
from rjax.routing.results import Routing
from rjax.sites.edges import PairedRun
from rjax.sites.positions import Positions, Window
from rjax.sites.wiring import Wiring, by_head, side_by_side

_EDGE_BLOCKS = 16  # of the intervals, which take memory for every edge
_FIRST_RUNGS, _RESOLUTION = 7, 0.02
# In choosing edges, the weight of one that works against the change. At 1, GPT-2 needs over twice
# as many edges to come as close to the model; at 0, the largest such edges would be missed.
_OPPOSING = 0.5
_ROUTED_ROWS, _ROUTED_MODES = 4096, 4
_CPU_BYTES, _STREAMS_KEPT = 2**31, 16  # for a batch; and for each stage, in all runs


class Asked(NamedTuple):
    """What is asked of a circuit. `x` gives the X of some rows; None takes their embeddings."""

    paired: Paired
    stretches: Stretches
    positions: Positions
    x: Callable[[Window, Tensor], Tensor] | None
    routed: int | list[int]
    steps: int
    tolerance: float
    level: float
    seed: np.ndarray


class Search:
    """The search on some `ranked` and some `tested` pairs."""

    def __init__(
        self, changes: Changes, wiring: Wiring, asked: Asked, ranked: np.ndarray, tested: np.ndarray
    ) -> None:
        self._changes, self._wiring, self._asked, self._sums = changes, wiring, asked, changes.sums
        self._ranked, self._tested = ranked, tested
        self._carrying = Carrying(asked.paired, asked.stretches, changes.sums)
        self._blocks = np.zeros(len(changes.units), int)
        for side in (ranked, tested):
            self._blocks[side] = np.unique(changes.units[side], return_inverse=True)[1]
        model = changes.model
        site = list(model.sites.values())[-1]
        streams = 3 * len(wiring.sources) * (1 + len(asked.paired.variables)) + _STREAMS_KEPT * len(
            wiring.stages
        )
        place = model.adapter.place_of(site.layer)
        room = devices.free_bytes_beside(place) // 2
        room = min(room, _CPU_BYTES) if devices.is_on_cpu(place) else room
        model.batch_positions = min(
            model.batch_positions, max(1, room // (4 * streams * site.width))
        )
        # The held-out pairs are run again and again.
        kept = 2 * _STREAMS_KEPT * len(wiring.stages) * site.width * model.lengths[tested].sum()
        self._keeps_runs, self._kept_runs = kept < room / 2, dict[bytes, PairedRun]()

    def circuit(self) -> Circuit:
        asked, changes, alike, doubts = self._asked, self._changes, [], []
        if asked.paired.variables:
            changes.add("Regressing on the variables", self._tested, self._regressed)
            alike, doubts = self._carrying.doubts(
                asked.positions.window(self._tested, trimmed=True)
            )
        changes.add("Scoring the edges", self._ranked, self._scored)
        if not self._sums.total("whole"):
            raise ValueError("y is the same for against as for the inputs, so there is no circuit")
        edges = self._edges()
        scores = edges.shares[:, 0, 0]
        kept, faithfulness, misfit = self._fewest(
            np.argsort(-np.maximum(scores, -_OPPOSING * scores), stable=True)
        )
        order = np.argsort(-np.abs(scores), stable=True)
        kept = order[np.isin(order, kept)]
        random = self._at_random(list(faithfulness))
        routings = self._routings(
            asked.routed if isinstance(asked.routed, list) else kept[: asked.routed].tolist()
        )
        edges = dataclasses.replace(edges, routings=routings)
        inputs = self._sums.by_block("scores")[:, self._wiring.edges[0] == 0, 0].sum(1)
        return Circuit(
            edges.chosen(order),
            edges.chosen(kept),
            faithfulness,
            random,
            misfit,
            with_margin(*map(float, shares_of(inputs, self._sums.by_block("whole"), asked.level))),
            tuple(alike),
            (len(self._ranked), len(self._tested)),
            (*changes.guesses, *doubts),
        )

    def _regressed(self, index: np.ndarray) -> Sums:
        run, found = self._run(index), Sums()
        window = self._window(run)
        for number, (change, design) in enumerate(self._designs(run, window)):
            self._carrying.add(found, number, design, change)
        return found

    def _scored(self, index: np.ndarray) -> Sums:
        run, found = self._run(index), Sums()
        (direction, real), window = self._direction(run, index), self._window(run)
        xp, parts = library_of(run.y), [change[..., None, :] for change in run.changes]
        for number, (change, design) in enumerate(
            self._designs(run, window) if self._asked.paired.variables else ()
        ):
            each = [change, *self._carrying.predicted(number, design, change)]
            parts[number] = xp.stack([by_head(part, len(parts[number])) for part in each], axis=3)
        scores = run.scores(
            list(self._changes.shares(self._asked.steps)[:, run.index]), direction, parts
        )
        if not to_host(xp.isfinite(xp.sum(scores))):
            raise ValueError("the gradient of y has NaN or infinity")

        blocks = self._blocks % _EDGE_BLOCKS
        found.add("whole", along(direction, run.other_y, run.y), real, blocks[index], _EDGE_BLOCKS)
        found.add(
            "scores",
            xp.sum(scores, axis=1, keepdims=True),
            np.ones(1, bool),
            blocks[run.index],
            _EDGE_BLOCKS,
        )
        whole, stretches = scores[..., 0], self._asked.stretches.at(window)
        flat = whole.reshape(-1, whole.shape[-1])
        by_position = product(beside(stretches.reshape(len(flat), -1).T, flat), flat)
        found.merge(
            Sums({"positions": by_position, "largest": Largest.of(whole, run.index, window.places)})
        )
        return found

    def _edges(self) -> Edges:
        """Return all edges, in the order of the wiring."""
        sums, wiring, level = self._sums, self._wiring, self._asked.level
        parts, whole = sums.by_block("scores"), sums.by_block("whole")
        rest = parts[..., :1] - parts[..., 1:].sum(-1, keepdims=True)
        score = shares_of(parts[..., :1], whole[:, None, None], level)
        carried, margins = shares_of(
            np.concatenate([parts[..., 1:], rest], -1), parts[..., :1], level
        )
        # The regression is as unsure as the rest is, on the pairs that it was fitted to.
        margins = np.hypot(
            margins, margins[:, -1:] * (len(self._ranked) / len(self._tested)) ** 0.5
        )
        shares = np.concatenate([np.stack(score, -1), np.stack([carried, margins], -1)], 1)
        examples = Largest(*sums.totals["largest"]).on_host(len(self._ranked) / whole.sum())
        names = (
            wiring.sources,
            wiring.targets,
            self._asked.stretches.names,
            list(self._asked.paired.variables),
        )
        arrays = shares, to_host(sums.totals["positions"]).T / whole.sum(), examples
        return Edges(
            *names, wiring.edges.T, *(array.astype(np.float32) for array in arrays), routings={}
        )

    def _fewest(self, order: np.ndarray) -> tuple[np.ndarray, dict[int, Estimate], Estimate]:
        """Double the number of edges until they are faithful, and then narrow the last gap."""
        tolerance, everything = self._asked.tolerance, len(order)
        circuit = functools.cache(lambda top: self._wiring.connected(order[:top]))
        found = {
            0: (Estimate(0, 0, 0), Estimate(1, 1, 1)),
            everything: (Estimate(1, 1, 1), Estimate(0, 0, 0)),
        }

        def run(*tops: int) -> None:
            circuits = {len(each): each for each in map(circuit, tops) if len(each) not in found}
            found.update(self._tested_on(circuits, "largest"))

        def side(top: int) -> int:
            """Return 0 if the circuit is faithful, and else whether it is above or below that."""
            run(top)
            gap = found[len(circuit(top))][0] - 1
            return int(np.sign(gap)) * (abs(gap) > tolerance)

        rungs, high = [*(2**n for n in range((everything - 1).bit_length())), everything], 0
        run(*rungs[:_FIRST_RUNGS])
        while start := side(low := high):  # one edge may carry it right across the band
            high = next(rung for rung in rungs if rung > low and side(rung) != start)
            low = max(low, *(rung for rung in (0, *rungs) if rung < high))
            while high - low > max(1, _RESOLUTION * high):
                middle = (low + high) // 2
                low, high = (middle, high) if side(middle) == start else (low, middle)
        return (
            circuit(high),
            {count: found[count][0] for count in sorted(found)},
            found[len(circuit(high))][1],
        )

    def _at_random(self, counts: Sequence[int]) -> dict[int, Estimate]:
        """Most random edges lie on no path, so many counts give the same circuit, or none."""
        order = np.random.default_rng([1, *self._asked.seed.tolist()]).permutation(counts[-1])
        circuits = {count: self._wiring.connected(order[:count]) for count in counts[:-1]}
        found = self._tested_on(
            {len(each): each for each in circuits.values() if len(each)}, "random"
        )
        shares = {
            n: found[len(each)][0] if len(each) else Estimate(0, 0, 0)
            for n, each in circuits.items()
        }
        return shares | {counts[-1]: Estimate(1, 1, 1)}

    def _tested_on(
        self, circuits: Mapping[int, np.ndarray], kind: str
    ) -> dict[int, tuple[Estimate, Estimate]]:
        """Return the faithfulness and the misfit of some circuits, by running them."""

        def of_batch(index: np.ndarray) -> Sums:
            run, found, blocks = self._run(index), Sums(), self._blocks[index] % BLOCKS
            direction, real = self._direction(run, index)
            for count, edges in circuits.items():
                whole, lost = (along(direction, y, run.y) for y in (run.other_y, run.y_with(edges)))
                for name, values in (("whole", whole), ("lost", lost), ("misfit", abs(lost))):
                    found.add((kind, count, name), values, real, blocks)
            return found

        def share(count: int, name: str) -> Estimate:
            if not self._sums.total((kind, count, "whole")):
                raise ValueError(
                    "y is the same for against as for the inputs, in all held-out pairs"
                )
            return self._sums.share((kind, count, name), (kind, count, "whole"), self._asked.level)

        if circuits:
            title = f"Running up to {max(circuits):,} {kind} edges"
            self._changes.add(title, self._tested, of_batch, str(list(circuits)))
        return {
            count: (share(count, "lost").from_one(), share(count, "misfit")) for count in circuits
        }

    def _routings(self, edges: Sequence[int]) -> dict[tuple[str, str], Routing]:
        """Route each edge at the inputs, on some of the held-out rows."""
        if not edges:
            return {}
        model, wiring, positions = self._changes.model, self._wiring, self._asked.positions
        live = self._tested[
            : np.searchsorted(np.cumsum(positions.counts[self._tested]), _ROUTED_ROWS) + 1
        ]

        def of_batch(index: np.ndarray) -> list[list[np.ndarray]]:
            run, real = self._run(index), model.y_rows.window(index, trimmed=model.trims).real
            steps, window = run.between(np.zeros(len(run.index))), self._window(run)
            numbers = index[:, None] * model.y_rows.real.shape[1] + np.arange(real.shape[1])
            pull = functools.partial(run.gradients, steps)
            (gradients,) = self._changes.metric.pulled_back(
                pull, run.y, numbers, real, self._asked.seed, 1
            )
            # Only rows that the counterfactual reaches, which leaves out a huge first token too.
            rows = window.real & have_moved(run.changes[-1][0], run.intact[-2].outputs[0])
            embedded = steps[0].after
            x = to_host(self._asked.x(window, embedded) if self._asked.x else embedded)[rows]
            return [
                [x, *(to_host(a)[rows] for a in run.through(steps, gradients, edge))]
                for edge in edges
            ]

        self._changes.progress("Routing the edges")
        batches = [
            found
            for _, found in model.in_batches(
                model.longest_first(live), lambda p: of_batch(p.sequences)
            )
        ]
        found = {}
        for edge, parts in zip(edges, zip(*batches, strict=True), strict=True):
            x, h, gradients = map(np.concatenate, zip(*parts, strict=True))
            names = wiring.sources[wiring.edges[0, edge]], wiring.targets[wiring.edges[1, edge]]
            with unannounced():
                routing = decoder.route(x, h, gradients=gradients, k=_ROUTED_MODES, kernel=Linear())
            if model.y_width == 1 and model.y_rows.is_single:  # one backward pass is exact
                exact = dataclasses.replace(routing.decoder, noise=0 * routing.decoder.noise)  # pyright: ignore[reportOperatorIssue]
                routing = dataclasses.replace(routing, decoder=exact)
            found[names] = routing
        return found

    def _run(self, index: np.ndarray) -> PairedRun:
        if (run := self._kept_runs.get(key := index.tobytes())) is None:
            against = self._changes.against.but(matches=None)  # these pairs line up as they are
            run = PairedRun(self._changes.model, self._wiring, index, against)
            if self._keeps_runs and index[0] in self._tested:
                self._kept_runs[key] = run
        return run

    def _window(self, run: PairedRun) -> Window:
        """Return a run's columns as rows.

        Padding and an answer's tokens are not real, and have the place of the row before them.
        """
        rows = self._asked.positions.window(run.index, trimmed=False)
        real = np.zeros((len(run.index), run.start + run.intact[0].stream.shape[1]), bool)
        real[rows.real.nonzero()[0], rows.columns[rows.real]] = True
        ranks = (real.cumsum(1) - 1).clip(0)[:, run.start :]
        places = np.take_along_axis(rows.places, ranks, 1)
        return Window(run.index, places, np.indices(ranks.shape)[1], real[:, run.start :])

    def _direction(self, run: PairedRun, index: np.ndarray) -> tuple[Tensor, np.ndarray]:
        model = self._changes.model
        real = model.y_rows.window(index, trimmed=model.trims).real
        y, other_y = model.finite(run.y, real), model.finite(run.other_y, real)
        return self._changes.direction(y, other_y, real), real

    def _designs(self, run: PairedRun, window: Window) -> list[tuple[Tensor, np.ndarray]]:
        """Return each stage's changes side by side, with Δv for the rows where there are any."""
        pairs = [
            (side_by_side(c), side_by_side(s.outputs))
            for c, s in zip(run.changes, run.intact, strict=False)
        ]
        return [
            (change, self._carrying.design(window, have_moved(change, rows)))
            for change, rows in pairs
        ]

"""The two passes of a trace: gradients on the fitted sequences, and swaps on the others."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.calculus.cka import cka_map
from rjax.causal.algorithms import Algorithm
from rjax.causal.distances import Metric
from rjax.causal.estimates import BLOCKS, Estimate, Sums
from rjax.causal.experiment import Experiment
from rjax.causal.networks import require_finite
from rjax.causal.swaps import EffectTotals
from rjax.causal.traces import Extreme, LayerTrace
from rjax.causal.variables import Swap, leading_components, projection_on
from rjax.causal.verdicts import TrialTotals
from rjax.inputs.batches import Arrays, join, view_name
from rjax.io.journal import Journal
from rjax.kernels.dot import Linear
from rjax.kernels.wrappers import Standardized
from rjax.numerics import random
from rjax.numerics.backend import evaluate_now
from rjax.routing import stream
from rjax.routing.diagnostics import unannounced
from rjax.routing.gradients import cotangent
from rjax.routing.options import Options
from rjax.routing.results import Routing
from rjax.workflows.networks.contexts import View
from rjax.workflows.networks.traced_model import ModelRun, TracedModel

_WIDEST_Y = 256  # for the observed decoder; a wider Y is folded to this many columns
_LOWEST_LOGIT = 50
_CHUNK_ROWS, _CHUNK_NUMBERS = 4096, 2**26
_EXTREMES, _SIMILARITY_ROWS = 8, 512


class Job(NamedTuple):
    """What is asked of a trace. `kernel_is_default` lets loud layers be standardised."""

    x: View
    options: Options
    kernel_is_default: bool
    k: tuple[int, int]
    metric: Metric
    cotangents: int
    algorithms: Sequence[Algorithm]
    refine: int
    swapped: int
    level: float


class Passes:
    """All that the passes add up is in `kept`, which the journal can save at any batch."""

    def __init__(
        self,
        model: TracedModel,
        experiment: Experiment,
        job: Job,
        journal: Journal,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._experiment, self._job = model, experiment, job
        self._journal, self._progress = journal, progress
        start = {"fitted": 0, "scored": 0, "swapped": 0, "stream": None}
        self.kept: dict[str, Any] = journal.read() or start | {
            "moments": {},
            "sums": {},
            "ends": {},
        }
        self._sums = Sums(self.kept["sums"])

    def run(self) -> tuple[dict[str, LayerTrace], TrialTotals]:
        experiment, job = self._experiment, self._job
        self._fit()
        self._progress("Solving the routings")
        with unannounced():
            found = stream.finalize(self.kept["stream"], k=job.k)
        routings = {
            n: (found[n, "y"], self._with_noise(found[n, "gradients"])) for n in self._model.layers
        }
        self._score(routings)

        probes = experiment.solved(self.kept["moments"])
        effects = EffectTotals(experiment, probes, job.metric, self._sums)
        trials = TrialTotals(experiment, probes, job.metric, job.algorithms, job.refine, self._sums)
        subspaces = {name: self._subspaces(name, pair[1]) for name, pair in routings.items()}
        plans = list(experiment.plans(experiment.first(job.swapped), experiment.generator(1)))
        steps = list(itertools.product(range(len(plans)), subspaces))
        batch_for = functools.lru_cache(1)(lambda number: experiment.batch(plans[number]))
        for number, layer in self._remaining("swapped", "Swapping", steps):
            effects.add(batch := batch_for(number), layer)
            trials.add(batch, layer)
            for name, swap in subspaces[layer].items():
                effects.measure(batch, layer, name, batch.change(layer, swap))
        return {name: self._layer(name, *pair, effects) for name, pair in routings.items()}, trials

    def similarity(self) -> np.ndarray:
        """The linear CKA of each two layers, on some held-out rows."""
        parts = []
        for index, run in self._experiment.runs(self._experiment.tested):
            real = self._experiment.real_in(index, run).ravel()
            parts.append([run.states[name][real] for name in self._model.layers])
            if sum(len(part[0]) for part in parts) >= _SIMILARITY_ROWS:
                break
        layers = [np.concatenate(own)[:_SIMILARITY_ROWS] for own in zip(*parts, strict=True)]
        return cka_map(layers, layers)

    def _remaining(self, counter: str, title: str, steps: Sequence[Any]) -> Iterator[Any]:
        """The steps that are not done yet. One counts as done when the next is asked for."""
        for number in range(self.kept[counter], len(steps)):
            if title:
                self._progress(f"{title}: {number + 1} of {len(steps)}")
            yield steps[number]
            self.kept[counter] = number + 1
            self._journal.note(self.kept)

    def _fit(self) -> None:
        """Batches are gathered into chunks, since adding to a stream costs as much for few rows."""
        model, parts = self._model, self._experiment.network.parts(self._experiment.fitted)
        numbers = sum(model.widths.values()) * (1 + self._job.cotangents)
        most = min(_CHUNK_ROWS, _CHUNK_NUMBERS // numbers or 1)
        if not all(kernel.feature_count(1) for kernel in self._job.options.kernels.values()):
            most = stream.sample_size(self._job.options)
        ends = np.cumsum([self._experiment.real[part].sum() for part in parts])
        chunks = [
            list(own)
            for _, own in itertools.groupby(range(len(parts)), lambda i: (ends[i] - 1) // most)
        ]
        for chunk in self._remaining("fitted", "", chunks):
            batches = []
            for number in chunk:
                self._progress(f"Taking gradients: {number + 1} of {len(parts)}")
                batches.append(self._fitted_rows(parts[number], number))
            rows, state = join(batches), self.kept["stream"]
            del batches
            self.kept["stream"] = stream.add_batch(state or self._start(rows), rows)

    def _start(self, sample: Arrays) -> stream.State:
        options = self._job.options
        if self._job.kernel_is_default and any(
            _has_loud_columns(sample[view_name("h", name)]) for name in self._model.layers
        ):
            options = options.but(kernels=options.kernels | {"h": Standardized(Linear())})
        return stream.start(sample, options, {})

    def _fitted_rows(self, index: np.ndarray, number: int) -> Arrays:
        run, job = self._model.run(index, linearize=True), self._job
        real, counted = (
            self._experiment.real_in(index, run),
            self._experiment.network.counted(index, run),
        )
        require_finite(run.y, counted, logits=job.metric.logits)
        self._experiment.add_moments(self.kept["moments"], index, run)
        draws = []
        for turn in range(job.cotangents):
            seed = evaluate_now(_seed_for, job.options.seed, number * job.cotangents + turn)
            given = (
                run.y,
                job.metric.root,
                counted,
                seed,
                turn,
                job.cotangents,
                1,
                job.metric.logits,
            )
            draws.append(run.gradients(np.asarray(cotangent(*given))))
        rows = self._views(index, run)
        for name in self._model.layers:
            own = np.hstack([draw[name][real.ravel()] for draw in draws])
            if not np.isfinite(own).all():
                raise ValueError(f"the gradient of y in the layer {name!r} has NaN or infinity")
            rows[view_name("gradients", name)] = own
        return rows

    def _views(self, index: np.ndarray, run: ModelRun) -> Arrays:
        real = np.flatnonzero(self._experiment.real_in(index, run))
        y = run.y[real if len(run.y) > len(index) else real // run.positions]
        rows = {
            "x": self._job.x(index, run.positions)[real],
            "y": _narrow(y, self._job.metric.logits),
        }
        return rows | {view_name("h", name): run.states[name][real] for name in self._model.layers}

    def _with_noise(self, routing: Routing) -> Routing:
        """One cotangent serves all the positions of a sequence that has one output."""
        model, decoder = self._model, routing.decoder
        factor = math.sqrt(model.real.sum() / len(model.real)) if model.is_pooled else 1
        factor *= not (model.has_one_output and self._job.cotangents >= model.y_width)
        decoder = dataclasses.replace(decoder, noise=decoder.noise * factor)  # pyright: ignore
        return dataclasses.replace(routing, decoder=decoder)

    def _score(self, routings: Mapping[str, tuple[Routing, Routing]]) -> None:
        experiment = self._experiment
        for index in self._remaining(
            "scored", "Scoring", experiment.network.parts(experiment.tested)
        ):
            run = self._model.run(index)
            rows, (sequences, positions) = (
                self._views(index, run),
                experiment.real_in(index, run).nonzero(),
            )
            blocks = experiment.units[index[sequences]] % BLOCKS
            for name, (observed, causal) in routings.items():
                h = rows[view_name("h", name)]
                scores = observed.scores(x=rows["x"], h=h, y=rows["y"])
                a = np.hstack([scores.u, scores.v], dtype=float)  # pyright: ignore
                b = np.hstack([scores.w, scores.w_tilde], dtype=float)  # pyright: ignore
                for mode, (p, q) in enumerate(zip(a.T, b.T, strict=True)):
                    for term, values in enumerate((p, q, p * p, q * q, p * q, 1)):
                        self._sums.add((name, mode, term), values, blocks)
                own = np.column_stack([index[sequences], positions, causal.scores(h=h).w_tilde])  # pyright: ignore
                own = np.vstack([self.kept["ends"].get(name, own[:0]), own])
                order = np.argsort(own[:, 2:], 0, stable=True)
                self.kept["ends"][name] = own[np.union1d(order[:_EXTREMES], order[-_EXTREMES:])]

    def _subspaces(self, layer: str, causal: Routing) -> dict[str, Swap]:
        covariance = np.asarray(self.kept["moments"][layer].covariance("h", "h"))
        reads = np.asarray(causal.readouts["v"].coefficients, float)[:, np.asarray(causal.tau) > 0]
        components = leading_components(covariance, max(1, reads.shape[1]))
        return {
            "modes": projection_on(reads, covariance),
            "components": Swap(components, components.T),
        }

    def _layer(
        self, name: str, observed: Routing, causal: Routing, effects: EffectTotals
    ) -> LayerTrace:
        level, ends, count = self._job.level, self.kept["ends"][name], self._job.k[0]
        held_out = [
            self._sums.estimate(_correlation, [(name, mode, term) for term in range(6)], level)
            if strength
            else Estimate(0, 0, 0)
            for mode, strength in enumerate(np.append(observed.sigma, observed.tau))
        ]
        held_out = [each.within(-1, 1) for each in held_out]

        def extremes(mode: int, sign: int) -> list[Extreme]:
            top = ends[np.argsort(-sign * ends[:, 2 + mode], stable=True)[:_EXTREMES]]
            return [
                Extreme(*self._model.origin(int(r[0]), int(r[1])), float(r[2 + mode])) for r in top
            ]

        modes = range(np.count_nonzero(causal.tau))
        return LayerTrace(
            observed,
            causal,
            held_out[:count],
            held_out[count:],
            effects.result(name, level),
            self._sums.ratio((name, "modes"), "unrelated", level),
            self._sums.ratio((name, "components"), "unrelated", level),
            [extremes(mode, 1) for mode in modes],
            [extremes(mode, -1) for mode in modes],
        )


def _seed_for(seed: Any, number: int) -> Any:
    return random.split(seed + np.array([0, number], np.uint32), 4)[3]


def _narrow(y: np.ndarray, logits: bool) -> np.ndarray:
    """Y for the observed decoder: logits less their mean, and random signed sums of many."""
    if logits:
        y = np.maximum(y - y.max(1, keepdims=True), -_LOWEST_LOGIT)
        y -= y.mean(1, keepdims=True)
    if y.shape[1] <= _WIDEST_Y:
        return y
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), y.shape[1])
    return np.add.reduceat(y * signs, np.arange(_WIDEST_Y) * y.shape[1] // _WIDEST_Y, 1)


def _has_loud_columns(rows: np.ndarray) -> bool:
    """Whether a few would swamp a relative ridge, and none is too quiet to be scaled up."""
    variances = np.sort(rows.var(0))
    return len(variances) >= 64 and variances[0] > 0 and variances[-10:].sum() > variances.sum() / 2


def _correlation(p: Any, q: Any, pp: Any, qq: Any, pq: Any, count: Any) -> Any:
    return (pq - p * q / count) / np.sqrt((pp - p * p / count) * (qq - q * q / count))

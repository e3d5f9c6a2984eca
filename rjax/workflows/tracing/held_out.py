"""The second pass of a trace: on held-out sequences, score each site's modes and run its swaps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rjax.calculus.cka import cka_map
from rjax.causal.estimates import BLOCKS, Estimate, Extreme, Sums, jackknife
from rjax.causal.experiment import Experiment
from rjax.causal.pairs import Pairing
from rjax.causal.swaps import EffectSwaps
from rjax.causal.traces import LayerTrace
from rjax.causal.trials import TrialSwaps
from rjax.numerics import backend
from rjax.numerics.devices import Tensor, beside, kept_where, library_of, take_rows, to_host
from rjax.routing.metric import Metric
from rjax.sites.model import Part, Run
from rjax.stats import extremes
from rjax.stats.correlation import correlation_from
from rjax.workflows.tracing.fit import Fit, SiteFit, Views
from rjax.workflows.tracing.input_view import View

_EXTREMES, _SIMILARITY_ROWS = 8, 512


class HeldOut:
    """Totals on the model's device, in a `state` that a journal can save after any site's swaps.

    The swapped sequences come first, and are scored in the same pass.
    """

    def __init__(
        self,
        experiment: Experiment,
        fit: Fit,
        fits: Mapping[str, SiteFit],
        x: Mapping[str, View | None],
        state: dict[str, Any],
    ) -> None:
        self._experiment, self._model, self._fits, self._x = experiment, experiment.model, fits, x
        self._scorers = {site: fit.scorer(each) for site, each in fits.items()}
        self._state, self.sums = state, Sums(state.setdefault("sums", {}))
        for name, start in (("scored", 0), ("swapped", {}), ("ends", {}), ("sample", {})):
            state.setdefault(name, start)
        self._sampled = self._sample()

    def run(
        self,
        pairing: Pairing,
        metric: Metric,
        effects: EffectSwaps,
        trials: TrialSwaps,
        before: Callable[[str], None],
    ) -> None:
        """Do what is not done yet. `before` is told of each step, when the `state` is whole."""
        experiment, model, done = self._experiment, self._model, self._state["swapped"]
        sites, swapped = list(model.sites), pairing.bases

        def swap(part: Part) -> None:
            batch = pairing.run(model, part, metric)
            self._score(batch.run, part.start, part.stop)
            for place, site in enumerate(sites):
                if (finished := done.get(site, 0)) < part.stop:
                    step = (part.number - 1) * len(sites) + place + 1
                    before(f"Swapping: {step} of {part.batches * len(sites)}")
                    pairs, sums = batch.without_first(finished - part.start), Sums()
                    effects.add(sums, pairs, site)
                    trials.add(sums, pairs, site)
                    for name, subspace in self._fits[site].subspaces.items():
                        change = subspace.change(pairs.differences(site))
                        pairs.add(sums, (site, name), pairs.effect(site, change))
                    self.sums.merge(sums)
                    done[site] = part.stop

        def score(part: Part) -> None:
            before(f"Scoring: {part.number} of {part.batches}")
            start, stop = len(swapped) + part.start, len(swapped) + part.stop
            self._score(model.run(part.sequences), start, stop)

        start = min(done.get(site, 0) for site in sites)
        list(model.in_batches(pairing.bases, swap, start=start, donors=pairing.donors))
        others = model.longest_first(experiment.tested[len(swapped) :])
        list(model.in_batches(others, score, start=self._state["scored"] - len(swapped)))

    def layer(self, site: str, effects: EffectSwaps, level: float) -> LayerTrace:
        observed, causal, subspaces = self._fits[site]
        terms, count = self.sums.by_block((site, "scores")), len(observed.sigma)
        with backend.host():
            held_out = [
                jackknife(_correlation, terms[:, :, mode].T, level).within(-1, 1)
                if strength > 0
                else Estimate(strength, strength, strength)
                for mode, strength in enumerate(np.append(observed.sigma, observed.tau))
            ]
        distances, places = map(to_host, self._state["ends"][site])
        positions = self._model.sites[site].positions.grid.size

        def end(side: int, mode: int) -> list[Extreme]:
            rows = zip(
                places[side, :, mode].tolist(), distances[side, :, mode].tolist(), strict=True
            )
            return [
                Extreme(p // positions, p % positions, -d if side else d) for p, d in rows if p >= 0
            ]

        modes = range(np.count_nonzero(causal.tau))
        highest, lowest = ([end(side, mode) for mode in modes] for side in (0, 1))
        by_modes, by_components = (
            self.sums.ratio((site, name), (site, "unrelated"), level) for name in subspaces
        )
        found = effects.result(self.sums, site, level), by_modes, by_components, highest, lowest
        return LayerTrace(observed, causal, held_out[:count], held_out[count:], *found)

    def similarity(self) -> np.ndarray:
        """Return the linear CKA of each two sites."""
        samples = [self._state["sample"][site] for site in self._model.sites]
        return cka_map(samples, samples)

    def _score(self, run: Run, start: int, stop: int) -> None:
        """Score a batch's first sequences, `start` to `stop` of all, unless that is done."""
        places = start + np.arange(len(run.index))
        counted = (places >= self._state["scored"]) & (places < stop)
        if not counted.any():
            return
        views, sums, ends, sample = Views(run, self._x), Sums(), {}, {}
        blocks = np.where(counted, self._experiment.units[run.index] % BLOCKS, -1)
        for site, scorer in self._scorers.items():
            real = self._experiment.fit_rows(run, site) & counted[:, None]
            (scores, causal), xp = scorer(views.of(site)), library_of(run.rows(site))
            p, q = (
                xp.concat(each, axis=-1)
                for each in ((scores.u, scores.v), (scores.w, scores.w_tilde))
            )
            terms = xp.stack([p, q, p * p, q * q, p * q, xp.ones_like(p)], axis=2)
            sums.add((site, "scores"), terms, real, blocks)
            numbers = (
                run.index[:, None] * self._model.sites[site].positions.grid.size
                + run.window_of(site).places
            )
            rows = causal.reshape(-1, causal.shape[-1]), np.where(real, numbers, -1).ravel()
            ends[site] = tuple(extremes.with_rows(self._state["ends"].get(site), *rows, _EXTREMES))
            sample[site] = self._with_sampled(run, site, real)
        self.sums.merge(sums)
        self._state["ends"], self._state["sample"], self._state["scored"] = ends, sample, stop

    def _sample(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Choose rows to compare the sites on; or if their rows differ, whole sequences."""
        tested = self._experiment.tested
        shared = {site.positions for site in self._model.sites.values()}
        if len(shared) > 1:
            return tested[:_SIMILARITY_ROWS], None
        (positions,), tested = shared, tested[:_SIMILARITY_ROWS]
        real = positions.real[tested]
        if self._experiment.loud:
            real = real & (positions.places[tested] != positions.grid.whole.places[tested, :1])
        sequences, rows = real.nonzero()
        chosen = self._experiment.generator(3).permutation(len(rows))[:_SIMILARITY_ROWS]
        return tested[sequences[chosen]], rows[chosen]

    def _with_sampled(self, run: Run, site: str, real: np.ndarray) -> Tensor:
        (sequences, places), rows, xp = self._sampled, run.rows(site), library_of(run.rows(site))
        if places is None:
            total = xp.sum(kept_where(real, rows), axis=1, keepdims=True)
            rows, places = total / beside(real.sum(1).clip(1)[:, None, None] * 1.0, rows), 0
        matches = (sequences[:, None] == run.index) & real.any(1)
        found = take_rows(
            rows, np.where(matches.any(1), matches.argmax(1) * rows.shape[1] + places, 0)
        )
        kept = self._state["sample"].get(site)
        return kept_where(matches.any(1), found) + (0 if kept is None else beside(kept, rows))


def _correlation(p: Any, q: Any, pp: Any, qq: Any, pq: Any, count: Any) -> Any:
    return correlation_from(pq - p * q / count, pp - p * p / count, qq - q * q / count)

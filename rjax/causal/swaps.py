"""The swaps behind the `Effects` of every site, batch by batch."""

import functools
from collections.abc import Mapping

import numpy as np

from rjax.causal.counterfactuals import Counterfactual
from rjax.causal.estimates import Estimate, Sums, jackknife
from rjax.causal.estimator import SKETCH, Estimator, OwnSwaps, Regressors, contrast_of
from rjax.causal.experiment import Experiment
from rjax.causal.mean_swaps import change_by, change_by_each
from rjax.causal.pairs import Pairing, Pairs, Sample
from rjax.causal.probes import Probes
from rjax.causal.regression import ADDITIVE, QUADRATIC, Features, Halves, by_block
from rjax.causal.variable_effects import ESTIMATED, FOUND, GIVEN, Effects, judged_use
from rjax.numerics.devices import Tensor, beside, in_float64, library_of, to_host
from rjax.routing.metric import by_row, sketched, squared_norms
from rjax.sites.positions import Positions

# Rows that are kept for the regressions: of a Y with many columns, with few, and of H.
_ROWS_IF_WIDE, _ROWS_IF_NARROW, _PROBED_ROWS = 2048, 8192, 2048
_MUCH_MORE, _FEWEST_PROBED, _PROBE_LANDMARKS = 0.15, 48, 160
_EXACT = Estimate(0, 0, 0)


class EffectSwaps:
    """A variable with counterfactuals is measured by them, and any other is estimated."""

    def __init__(
        self,
        experiment: Experiment,
        probes: Mapping[str, Probes],
        pairing: Pairing,
        given: Mapping[str, Counterfactual],
    ) -> None:
        self._experiment, self._probes, self._names = experiment, probes, experiment.names
        self._pairing, self._changed, table = pairing, dict(given), experiment.table
        self._basis = {
            n: GIVEN if n in given else FOUND if table else ESTIMATED for n in self._names
        }
        for name in self._names:
            if table and name not in given:
                self._changed[name] = table.counterfactual(name, pairing, experiment.generator(5))
        self._estimated = [name for name in self._names if name not in self._changed]
        self._moved = {
            site: {name: [name, *fit.companions(name, self._names)] for name in self._estimated}
            for site, fit in probes.items()
        }
        self._samples: dict[Positions, Sample] = {}
        self._regressors: dict[Positions, Regressors] = {}

    def add(self, sums: Sums, pairs: Pairs, site: str) -> None:
        """Run one site's swaps on a batch, and add their effects to `sums`."""
        pairs.add(sums, (site, "unrelated"), pairs.unrelated)
        if self._estimated:
            self._add_mean_swaps(sums, pairs, site)
        else:
            pairs.add(sums, (site, "layer"), pairs.whole_effect(site))
        for name, changed in self._changed.items():
            if name not in pairs.counterfactuals:
                pairs.counterfactuals[name] = changed.beside(pairs.run)
            other = pairs.counterfactuals[name]
            if pairs.run.model.carries_all(site, changed.inputs):
                effect = pairs.metric.distances(pairs.points, pairs.real_rows(other.finite_y()))
            else:
                effect = pairs.effect(site, other.rows(site) - pairs.run.rows(site))
            pairs.add(sums, (site, name, "used"), effect * changed.weight)
        if self._names:
            add_presence(sums, pairs, self._experiment, self._probes[site], site, (site,))
            scores = self._probes[site].scores(pairs.run.rows(site), self._probes[site].components)
            sums.keep((site, "summary"), self._sample_of(site).numbers(pairs), scores)

    def result(self, sums: Sums, site: str, level: float) -> Effects:
        layer = sums.ratio((site, "layer"), (site, "unrelated"), level)
        used, control, present, nonlinear, words = {}, {}, {}, {}, {}
        guesses, unexplained = self._experiment.guesses(site), Estimate()
        if self._estimated:
            estimator = self._estimator(sums, site)
            unexplained = estimator.unexplained(level)
            for name, moved in self._moved[site].items():
                *changes, response = _thirds(self._kept(sums, site, name, "steps"))
                swaps = OwnSwaps(changes, self._kept(sums, site, name, "product")[:, 0], response)
                used[name], control[name] = estimator.of(moved, swaps, level)
        elif not self._names or self._experiment.table:
            unexplained = _EXACT if self._names else _EXACT.from_one()

        for name in self._names:
            is_constant = name in self._probes[site].constant
            present[name] = Estimate() if is_constant else presence(sums, (site, name), level)
            if name in self._changed:
                used[name] = sums.ratio((site, name, "used"), (site, "unrelated"), level)
                control[name] = _EXACT
            companions = self._moved[site].get(name, [])[1:]
            evidence = used[name], control[name], self._basis[name], layer, unexplained, companions
            words[name] = judged_use(*evidence)
            if name in self._probes[site].counts:
                guesses += (f"The integers of {name!r} are probed as a count, and not as classes.",)
        if unread := [name for name in self._names if present[name] < 1 - _MUCH_MORE]:
            for name, found in self._kernel_probes(sums, site, unread, level).items():
                if found > max(present[name], 0) + _MUCH_MORE and found.low > present[name].high:
                    nonlinear[name] = found
        return Effects(
            present,
            nonlinear,
            {name: used[name] for name in self._names},
            {name: control[name] for name in self._names},
            {name: verdict for name, (verdict, _) in words.items()},
            {name: reason for name, (_, reason) in words.items()},
            self._basis,
            layer,
            unexplained,
            self._probes[site].alike(self._names) if self._estimated else (),
            guesses,
            self._experiment.serial,
            self._experiment.directions(self._probes.get(site)),
        )

    def _add_mean_swaps(self, sums: Sums, pairs: Pairs, site: str) -> None:
        means, rows = self._probes[site].means, pairs.run.rows(site)
        steps_of = functools.partial(means.steps, pairs.run.window_of(site), pairs.sources(site))
        numbers, xp = self._outputs.numbers(pairs), library_of(pairs.points)

        def keep(*name: str, values: Tensor) -> None:
            sums.keep((site, *name), numbers, values)

        def swapped(name: str, moved: list[str]) -> list[Tensor]:
            steps = steps_of(moved, only_known=True)
            changes = [change_by(steps, fit, rows) for fit in means.halves]
            first, second = (pairs.step(site, change) for change in changes)
            keep(name, "product", values=by_row(lambda a, b: xp.sum(a * b, axis=1), first, second))
            first, second = sketched(first, SKETCH), sketched(second, SKETCH)
            error = change_by_each(steps, means.errors, contrast_of(pairs.blocks), rows)
            response = sketched(pairs.step(site, changes[0] + error), SKETCH) - first
            keep(name, "steps", values=xp.concat([first, second, response], axis=-1))
            return [first, second]

        whole = pairs.whole_step(site)
        pairs.add(sums, (site, "layer"), by_row(squared_norms, whole))
        whole = sketched(whole, SKETCH)
        own_swaps = [swapped(name, moved) for name, moved in self._moved[site].items()]
        variables = self._experiment.variables[site].values()
        if len(variables) > 1 or any(each.known is not None for each in variables):
            changes = (change_by(steps_of(self._names), fit, rows) for fit in means.halves)
            own_swaps = [[sketched(pairs.step(site, change), SKETCH) for change in changes]]
        keep("rests", values=xp.concat([whole, *(whole - step for step in own_swaps[0])], axis=-1))
        keep("distance", values=pairs.unrelated)

    def _estimator(self, sums: Sums, site: str) -> Estimator:
        experiment, positions = self._experiment, self._experiment.model.sites[site].positions
        if positions not in self._regressors:
            seen = {name: experiment.seen(site, name) for name in self._names}
            regressors = Regressors(experiment.variables[site], positions, self._outputs, seen)
            self._regressors = {positions: regressors}  # one at a time, since they are large
        whole, *rests = _thirds(self._kept(sums, site, "rests"))
        unrelated, pairs = self._kept(sums, site, "distance")[:, 0], len(self._pairing.bases)
        pairs *= len(unrelated) / experiment.model.y_rows.counts[self._pairing.bases].sum()
        share = pairs / (pairs + len(experiment.fitted))
        return Estimator(self._regressors[positions], unrelated, whole, rests, share)

    def _kernel_probes(
        self, sums: Sums, site: str, names: list[str], level: float
    ) -> dict[str, Estimate]:
        """Fit each half of the held-out rows, and score the other."""
        sample, summary = self._sample_of(site), self._kept(sums, site, "summary")
        is_scored = (sample.places()[:, 1] == 0) | (site not in self._experiment.loud)
        blocks, xp = sample.blocks[is_scored], library_of(summary)
        if len(blocks) < _FEWEST_PROBED or len(np.unique(blocks % 2)) < 2:
            return {}
        summary = summary[beside(np.flatnonzero(is_scored), summary)]
        summary = summary - xp.mean(summary, axis=0)
        summary = summary / (float(to_host(xp.mean(squared_norms(summary)))) ** 0.5 or 1)
        landmarks = self._experiment.generator(8).permutation(len(blocks))[:_PROBE_LANDMARKS]
        features = (Features([summary], k, landmarks).of_rows for k in (QUADRATIC, ADDITIVE))
        designs, found = [Halves(rows - xp.mean(rows, axis=0), blocks) for rows in features], {}
        for name in names:
            if (variable := self._experiment.variables[site][name]).known is not None:
                continue
            columns = sample.values_of(variable, sample.positions)[0]
            wanted = self._probes[site].centered(name, columns[is_scored])
            wanted = beside(sketched(wanted - wanted.mean(0), SKETCH), summary)
            errors = np.vstack([design.errors([wanted, wanted]) for design in designs])
            parts = errors[errors.sum(1).argmin()], by_block(blocks, squared_norms(wanted))
            found[name] = jackknife(np.divide, np.array(parts), level).within(0, np.inf).from_one()
        return found

    def _kept(self, sums: Sums, site: str, *name: str) -> Tensor:
        model = self._experiment.model
        place = model.adapter.place_of(model.sites[site].layer)
        return sums.kept((site, *name), in_float64(place[:0]))

    def _sample_of(self, site: str) -> Sample:
        positions = self._experiment.model.sites[site].positions
        if positions not in self._samples:
            generator = self._experiment.generator(6)
            self._samples[positions] = Sample(positions, self._pairing, _PROBED_ROWS, generator)
        return self._samples[positions]

    @functools.cached_property
    def _outputs(self) -> Sample:
        model = self._experiment.model
        most = _ROWS_IF_WIDE if 4 * model.y_width > SKETCH else _ROWS_IF_NARROW
        return Sample(model.y_rows, self._pairing, most, self._experiment.generator(7))


def add_presence(
    sums: Sums, pairs: Pairs, experiment: Experiment, probes: Probes, site: str, key: tuple
) -> None:
    """Add the errors of a site's probes to `sums`, under a `key` and each variable's name."""
    run, scored = pairs.run, experiment.fit_rows(pairs.run, site)
    for name in experiment.names:
        error, variance = probes.errors(name, run.rows(site), run.window_of(site))
        real = scored & experiment.variables[site][name].is_known(run.window_of(site))
        pairs.add(sums, (*key, name, "error"), error, real)
        pairs.add(sums, (*key, name, "variance"), variance, real)


def presence(sums: Sums, key: tuple, level: float) -> Estimate:
    return sums.ratio((*key, "error"), (*key, "variance"), level).from_one()


def _thirds(rows: Tensor) -> list[Tensor]:
    width = rows.shape[1] // 3
    return [rows[:, start : start + width] for start in range(0, 3 * width, width)]

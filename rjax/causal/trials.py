"""The swaps that try an algorithm in a layer, and their scores."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal.algorithms import Algorithm
from rjax.causal.estimates import Estimate, Sums
from rjax.causal.experiment import Experiment
from rjax.causal.mean_swaps import change_by
from rjax.causal.pairs import Pairs
from rjax.causal.probes import Probes
from rjax.causal.refinement import refined
from rjax.causal.swaps import add_presence, presence
from rjax.numerics.devices import Tensor, beside, library_of, take_rows
from rjax.routing.metric import Metric, squared_norms
from rjax.sites.edits import Subspace

# A layer that holds only the output scores up to about ½, by moving it part of the way.
HOLDS, FAILS, SUPPORTS = 0.75, 2 / 3, 0.5
# A failed swap refutes an algorithm where its probes read this much, what they leave of the layer
# has little of its effect, and that effect is not small.
_READ, _LEFT, _CARRIED = 0.9, 0.1, 0.25
_MISFIT = 0.5  # of the output's variance: an algorithm that misses more does not compute it
Change = Callable[[Pairs], Tensor]  # to a site


class Trial(NamedTuple):
    """One algorithm in one layer, by variable. Each figure has an interval, `low` to `high`.

    Attributes:
        score: 1 − E‖Δy − wanted‖² / E‖wanted‖², where `wanted` is how the swap changes the
            algorithm's output. Doing nothing scores 0. NaN if the algorithm ignores the variable.
        accuracy: For classes, how often the swap gives the wanted one, where that is a new one.
        closed_form: If the swaps were refined, the score before that.
        untrained: The score of the untrained network, treated in the same way.
    """

    score: dict[str, Estimate]
    accuracy: dict[str, Estimate] | None
    closed_form: dict[str, Estimate] | None
    untrained: dict[str, Estimate] | None

    @property
    def weakest(self) -> Estimate:
        """The least score, with the least of the low ends and of the high ones."""
        return _weakest(self.score)

    @property
    def is_supported(self) -> bool:
        """If the swaps were refined, each went much of the way before that."""
        return self.closed_form is None or _weakest(self.closed_form) > SUPPORTS

    @property
    def holds(self) -> bool:
        """Every swap surely works, in part before refining, and not in an untrained network."""
        is_learned = self.untrained is None or _weakest(self.untrained).high < FAILS
        return self.weakest.low > HOLDS and is_learned and self.is_supported


class TrialSwaps:
    """The swaps behind the `Trial` of every algorithm at every site, and their running `sums`."""

    def __init__(
        self,
        experiment: Experiment,
        probes: Mapping[str, Probes],
        metric: Metric,
        algorithms: Sequence[Algorithm],
        steps: int,
        sums: Sums,
    ) -> None:
        self.experiment, self.algorithms, self.sums = experiment, algorithms, sums
        self.layers, self._is_refined, self._probes = (
            tuple(experiment.model.sites),
            steps > 0,
            probes,
        )
        self._swaps: dict[tuple[str, str, str], dict[str, Change]] = {}
        self._rests: dict[tuple[str, str], Subspace] = {}
        for algorithm, site in itertools.product(algorithms, self.layers):
            self._rests[algorithm.name, site] = probes[site].together(algorithm.variables)
            for name in algorithm.variables:
                swaps = {"score": self._closed_form(algorithm, site, name)}
                if steps:
                    better = refined(experiment, site, algorithm, name, probes[site], metric, steps)
                    swaps = {"score": _along(better, site), "closed_form": swaps["score"]}
                self._swaps[algorithm.name, site, name] = swaps

    def add(self, sums: Sums, pairs: Pairs, site: str) -> None:
        """Run one site's swaps on a batch, and add how near they come to `sums`."""
        if not self.algorithms:
            return
        variables, real = self.experiment.variables[site], pairs.run.y_window.real
        y, differences = pairs.run.finite_y(), pairs.differences(site)
        add_presence(sums, pairs, self.experiment, self._probes[site], site, ("probe", site))
        pairs.add(sums, ("whole", site), pairs.whole_effect(site))
        pairs.add(sums, ("unrelated", site), pairs.unrelated)
        for algorithm in self.algorithms:
            intact, place = algorithm.target(pairs, site, variables), (algorithm.name, site)
            rest = differences - self._rests[place].change(differences)
            pairs.add(sums, (*place, "rest"), pairs.effect(site, rest))
            sources = pairs.run.y_window.sources(pairs.partners)
            for kind, points in zip(("spread", "misfit"), intact.misfit(y, real), strict=True):
                pairs.add(sums, (*place, kind), squared_norms(take_rows(points, sources) - points))
            start = intact.points_of(y, real)
            for name in algorithm.variables:
                wanted, key = algorithm.target(pairs, site, variables, name), (*place, name)
                step, is_new = wanted.points(y) - intact.points(y), wanted.labels != intact.labels
                pairs.add(sums, (*key, "idle"), squared_norms(step))
                pairs.add(sums, (*key, "asked"), wanted.differs_from(intact))
                pairs.add(sums, (*key, "new"), is_new)
                pairs.add(sums, (algorithm.name, "has classes"), real & (wanted.metric is None))
                for kind, change in self._swaps[key].items():
                    moved = pairs.changed(site, change(pairs))
                    missed = wanted.points_of(moved, real) - start - step
                    pairs.add(sums, (*key, kind), squared_norms(missed))
                    hits = library_of(y).argmax(moved, axis=-1) == beside(wanted.labels, y)
                    pairs.add(sums, (*key, kind, "hits"), hits, real & is_new)

    def is_refuted(self, algorithm: Algorithm, level: float) -> bool:
        """Return whether failed swaps count against it, and not against the swaps themselves."""
        sums, name = self.sums, algorithm.name
        return any(
            sums.ratio((name, site, "misfit"), (name, site, "spread"), level).low > _MISFIT
            or (
                all(presence(sums, ("probe", site, v), level) > _READ for v in algorithm.variables)
                and sums.ratio((name, site, "rest"), ("whole", site), level).high < _LEFT
                and sums.ratio(("whole", site), ("unrelated", site), level) > _CARRIED
            )
            for site in self.layers
        )

    def _closed_form(self, algorithm: Algorithm, site: str, name: str) -> Change:
        """A whole sequence's variable may sit at a few positions, so it is written by position."""
        probes, experiment = self._probes[site], self.experiment
        is_spread = not experiment.model.sites[site].positions.is_single
        if not is_spread or experiment.variables[site][name].positions > 1:
            return _along(probes.swap(name, algorithm.variables), site)
        moved = [name, *probes.companions(name, algorithm.variables)]
        fit = probes.means.fitted(algorithm.variables)

        def change(pairs: Pairs) -> Tensor:
            steps = probes.means.steps(pairs.run.window_of(site), pairs.sources(site), moved)
            return change_by(steps, fit, pairs.run.rows(site))

        return change

    def trial(self, algorithm: Algorithm, site: str, level: float, blocks: slice) -> Trial:
        def score(name: str, kind: str) -> Estimate:
            key = algorithm.name, site, name
            if not self.sums.total((*key, "asked")):
                return Estimate()
            return self.sums.ratio((*key, kind), (*key, "idle"), level, blocks).from_one()

        def accuracy(name: str) -> Estimate:
            key = algorithm.name, site, name
            return self.sums.ratio((*key, "score", "hits"), (*key, "new"), level, blocks).within(
                0, 1
            )

        names, has_classes = algorithm.variables, self.sums.total((algorithm.name, "has classes"))
        return Trial(
            {name: score(name, "score") for name in names},
            {name: accuracy(name) for name in names} if has_classes else None,
            {name: score(name, "closed_form") for name in names} if self._is_refined else None,
            None,
        )


def _along(subspace: Subspace, site: str) -> Change:
    return lambda pairs: subspace.change(pairs.differences(site))


def _weakest(scores: Mapping[str, Estimate]) -> Estimate:
    ends = [(score, score.low, score.high) for score in scores.values() if not math.isnan(score)]
    return Estimate(*np.min(ends, 0)) if ends else Estimate()

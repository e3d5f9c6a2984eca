"""Which sequences are fitted and which are tested, and what is fitted before any swap."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rjax.causal.counterfactuals import Counterfactual, Factorial, given
from rjax.causal.directions import Direction
from rjax.causal.mean_swaps import CONTRASTS, FOLDS, MeanSwaps
from rjax.causal.pairs import Pairing, Pairs
from rjax.causal.probes import Probes, ProbeTotals
from rjax.causal.variables import Variable, variables_by_site
from rjax.inputs.arguments import seed_from
from rjax.inputs.categories import group_codes
from rjax.inputs.rows import checked_rows
from rjax.inputs.views import NUMBERS
from rjax.kernels.dot import Linear
from rjax.kernels.gradients import Gradients
from rjax.numerics import backend
from rjax.routing import advice
from rjax.routing.linear import linear_whitener
from rjax.routing.metric import Metric, require_width
from rjax.routing.options import checked_options
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model, Run
from rjax.sites.totals import Totals
from rjax.stats.dependence import Dependence, dependence_in
from rjax.stats.splits import held_out_units

_STRETCHES = 32  # of the tested rows of a series
_MOST_UNSEEN = 0.1
_METRIC_ROWS = 8192
_FEWEST_UNITS = 8


class Experiment:
    """A split of the sequences that keeps groups, repeats and alike neighbours on one side.

    Attributes:
        variables: By site, and then by name.
        fitted, tested: The numbers of the sequences, in a random order.
        units: For each sequence, a number that it shares with those it depends on.
        serial: Whether neighbours were found alike, and so split by stretches.
        table: The inputs by the variables' values, if they hold the counterfactuals of each.
        loud: The sites whose fits leave out each sequence's first token.
    """

    def __init__(
        self, model: Model, variables: Any, groups: Any, held_out: float, key: Any
    ) -> None:
        self.model, self.variables = model, variables_by_site(variables, model)
        self.loud: frozenset[str] = frozenset()
        self.table = Factorial.of(model, self.variables)
        live, count = np.flatnonzero(model.live), len(model.inputs)
        seed = np.asarray(seed_from(key))
        self._seed = seed.tolist()
        codes = None if groups is None else group_codes(groups, count)[0][live]
        with backend.host():
            views = dict.fromkeys("xh", model.inputs.summary()[live])
            rows = checked_rows(views, dict.fromkeys(views, NUMBERS), to_fit=False)
            if codes is not None:
                codes, group_count, _ = group_codes(codes, len(live))
                rows = rows.but(groups=codes, group_count=group_count)
            # The rows of a table are draws of its cells, so they may repeat, and in any order.
            found = Dependence() if self.table else dependence_in(rows, False)
            fitted, tested = _split(live, codes, found, seed, held_out)
            if found.serial and self._has_new_categories(fitted, tested):
                found = found._replace(serial=None)  # a table in order, rather than a series
                fitted, tested = _split(live, codes, found, seed, held_out)

        self.serial, self.units = bool(found.serial), np.arange(count)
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

        originals = self.units.copy()
        if found.first is not None:
            originals[live] = live[found.first] if codes is None else found.first[codes]
        self._repeats = int(np.sum(originals != self.units))
        kinds, numbers = np.unique(originals[self.fitted], return_inverse=True)
        self._distinct = len(kinds) / len(np.unique(self.units[self.fitted]))
        self._folds = np.zeros(count, int)
        self._folds[self.fitted] = self.generator(4).permutation(len(kinds))[numbers] % FOLDS

    @property
    def names(self) -> list[str]:
        """The names of the variables."""
        return list(next(iter(self.variables.values())))

    def guesses(self, site: str | None = None) -> tuple[str, ...]:
        """Return what was taken for padding, repeats, a series, or at a site a loud token."""
        found = list(advice.about_padding(self.model.guessed_padding))
        found += advice.about_dependence(False, self._repeats)
        if self.serial:
            found.append(
                "Neighbouring rows are alike, so they were held out in stretches. If you know "
                "which rows belong together, give groups=."
            )
        if site in self.loud or (site is None and self.loud):
            found.append(
                "The first token of each sequence has huge activations, which would take over the "
                "fits, so they leave it out. Swaps include it."
            )
        return tuple(found)

    def generator(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([purpose, *self._seed])

    def on(self, model: Model) -> "Experiment":
        """Return the same split and pairs, for another network."""
        ours, theirs = (
            {name: site.positions.real.shape for name, site in each.sites.items()}
            for each in (self.model, model)
        )
        if ours != theirs:
            raise ValueError("untrained must have the same layers and rows as the network")
        other = copy.copy(self)
        other.model, other.table = model, self.table and Factorial.of(model, self.variables)
        return other

    def weighed(self, changed: Mapping[str, Counterfactual]) -> dict[str, Counterfactual]:
        """Check a user's counterfactuals against the variables, and give them their weights."""
        variables = next(iter(self.variables.values()))
        for name in changed.keys() - variables.keys():
            known = ", ".join(map(repr, variables)) or "none"
            raise ValueError(f"against names {name!r}, but the variables are {known}")
        return {n: given(n, variables[n], self.model, each) for n, each in changed.items()}

    def seen(self, site: str, name: str) -> np.ndarray:
        """Return which of a variable's columns each fit of a mean swap has rows for."""
        variable, positions = self.variables[site][name], self.model.sites[site].positions
        if variable.categories is None:
            return np.ones((2, variable.width), bool)
        sides = CONTRASTS[0][self._folds[self.fitted]]
        return np.array([variable.seen(positions, self.fitted[sides == s]) for s in (1, -1)])

    def totals(self, site: str, state: dict[str, Any] | None = None) -> ProbeTotals:
        """Return a site's totals. Without a `state` for a journal, they are in float64."""
        kept, variables = {} if state is None else state, self.variables[site]
        means = MeanSwaps(
            self.model.sites[site], variables, self.fitted, kept.setdefault("means", {})
        )
        return ProbeTotals(
            variables, means, self._folds, self._distinct, kept, precise=state is None
        )

    def first(self, positions: int, fewest: int = _FEWEST_UNITS) -> np.ndarray:
        """Return as many tested sequences as have this many positions, but enough for intervals."""
        count = np.searchsorted(np.cumsum(self.model.lengths[self.tested]), positions, "right")
        firsts = np.sort(np.unique(self.units[self.tested], return_index=True)[1])
        return self.tested[: max(count, firsts[:fewest][-1] + 1)]

    def fit_rows(self, run: Run, site: str) -> np.ndarray:
        """Return which of a site's rows are fitted and scored. A swap takes all the real ones."""
        window = run.window_of(site)
        if site not in self.loud:
            return window.real
        starts = self.model.sites[site].positions.grid.whole.places[run.index, :1]
        return window.real & (window.places != starts)

    def probes(self, *, refined: bool = False, on_all: bool = False) -> dict[str, Probes]:
        """Fit each site's probes, in one pass over the fitted sequences or over all."""
        if not self.names:
            return {}
        totals = {site: self.totals(site) for site in self.model.sites}
        index = np.flatnonzero(self.model.live) if on_all else self.fitted
        for _, run in self.model.in_batches(index, lambda part: self.model.run(part.sequences)):
            for site, each in totals.items():
                each.add(run.rows(site), run.window_of(site), self.fit_rows(run, site))
        return varying({site: Probes(each, keep_spread=refined) for site, each in totals.items()})

    def directions(self, probes: Probes | None) -> dict[str, Direction]:
        """A language model's edits leave its huge first token alone."""
        is_causal, names = self.model.adapter.is_causal, self.names
        return {n: probes.direction(n, names, is_causal) for n in names} if probes else {}

    def pairing(self, index: np.ndarray, generator: np.random.Generator) -> Pairing:
        return Pairing.drawn(index, self.units, self.model.lengths, generator)

    def pairs(
        self, metric: Metric, pairing: Pairing | None = None, most: int | None = None
    ) -> Iterator[Pairs]:
        """Run pairs in batches of at `most` sequences. By default they are all the tested ones."""
        model, pairing = self.model, pairing or self.pairing(self.tested, self.generator(1))
        if most is not None:
            model = dataclasses.replace(
                model, lengths=np.ones_like(model.lengths), batch_positions=most
            )
        batches = model.in_batches(
            pairing.bases, lambda p: pairing.run(model, p, metric), donors=pairing.donors
        )
        return (pairs for _, pairs in batches)

    def _has_new_categories(self, fitted: np.ndarray, tested: np.ndarray) -> bool:
        variables: Mapping[str, Variable] = next(iter(self.variables.values()))
        coded = (each.values for each in variables.values() if each.categories is not None)
        return any(np.isin(v[tested], v[fitted], invert=True).mean() > _MOST_UNSEEN for v in coded)


def fitted_metric(model: Model, request: Gradients, index: np.ndarray, *others: Inputs) -> Metric:
    """Return the metric. The default whitens Y on the first of these sequences, of all inputs."""
    if model.logits:
        return Metric(None, True)
    require_width(request, model.y_width)
    if request.metric != "covariance":
        root = None if request.matrix is None else np.linalg.cholesky(np.asarray(request.matrix))
        return Metric(root, False)
    enough = np.searchsorted(np.cumsum(model.y_rows.counts[index]), _METRIC_ROWS) + 1
    order, totals = model.longest_first(index[:enough]), Totals()
    for inputs in (model.inputs, *others):
        for _, run in model.in_batches(
            order, lambda p, i=inputs: model.run(p.sequences, (), inputs=i)
        ):
            totals.add({"y": run.finite_y()}, run.y_window.real, [("y", "y")])
    options = checked_options(Linear(), None, None, None)
    return Metric(linear_whitener(totals.covariance("y", "y"), totals.count, options), False)


def varying(probes: dict[str, Probes]) -> dict[str, Probes]:
    """Return the probes, if each variable varies on the fitted rows of some site."""
    for name in set.intersection(*(each.constant for each in probes.values())):
        raise ValueError(f"the variable {name!r} is constant on the fitted rows")
    return probes


def _split(
    live: np.ndarray, codes: Any, found: Dependence, seed: Any, share: float
) -> tuple[np.ndarray, np.ndarray]:
    lengths = None if codes is None else np.bincount(codes)
    drawn = held_out_units(seed, len(live), lengths, False, share, found)
    flags, used = drawn.flags, np.ones_like(drawn.flags) if drawn.used is None else drawn.used
    flags, used = (flags, used) if codes is None else (flags[codes], used[codes])
    return live[~flags & used], live[flags & used]

"""`interchange`: does a network run an algorithm? Swap each variable in both, and compare."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.causal.algorithms import CANNOT_TELL, NEITHER, Algorithm, checked_algorithms
from rjax.causal.estimates import Estimate, Sums, checked_level
from rjax.causal.experiment import Experiment, fitted_metric
from rjax.causal.pairs import Pairs
from rjax.causal.probes import Probes
from rjax.causal.refinement import refined
from rjax.inputs.arguments import require_count
from rjax.numerics.devices import beside, library_of
from rjax.numerics.pytree import show
from rjax.routing.metric import Metric, checked_request
from rjax.sites.downstream import Downstream, from_arrays

# A layer that holds only the output scores up to about ½, by moving it part of the way.
HOLDS, FAILS = 0.75, 2 / 3
_ALL, _CHOOSING, _SCORING = slice(None), slice(0, None, 2), slice(1, None, 2)


class Trial(NamedTuple):
    """One algorithm in one layer, by variable. Each figure has an interval, `low` to `high`.

    Attributes:
        score: 1 − E‖y_swapped − wanted‖² / E‖y − wanted‖², where `wanted` is the algorithm's output
            with the variable swapped. Doing nothing scores 0. NaN if the algorithm ignores it.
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
    def holds(self) -> bool:
        """Every swap surely works, and not all of them do in an untrained network."""
        is_learned = self.untrained is None or _weakest(self.untrained).high < FAILS
        return self.weakest.low > HOLDS and is_learned


@dataclasses.dataclass(frozen=True, repr=False)
class Interchange:
    """Which algorithm a network runs.

    Attributes:
        verdict: The name of an algorithm, "neither" or "cannot tell".
        reason: Why, in a sentence or two.
        algorithm, layer: The one that came closest, and where.
        score, accuracy, closed_form, untrained: Its `Trial`. Among several layers, these are from
            other rows than those that chose the layer.
        trials: A `Trial` for each (algorithm, layer), from all the held-out rows.
    """

    verdict: str
    reason: str
    algorithm: str
    layer: str
    score: dict[str, Estimate]
    accuracy: dict[str, Estimate] | None
    closed_form: dict[str, Estimate] | None
    untrained: dict[str, Estimate] | None
    trials: dict[tuple[str, str], Trial]

    def __repr__(self) -> str:
        fields = {name: field for name, field in vars(self).items() if field and name != "trials"}
        return show("Interchange", **fields)

    def table(self) -> list[dict[str, Any]]:
        """The trials as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `algorithm`, `layer` and `variable`, with the figures of its `Trial`,
            and the `_low` and `_high` end of each.
        """
        rows = []
        for (algorithm, layer), trial in self.trials.items():
            for name in trial.score:
                rows.append({"algorithm": algorithm, "layer": layer, "variable": name})
                for field, figures in trial._asdict().items():
                    rows[-1] |= figures[name].columns(field) if figures else {}
        return rows


def interchange(
    variables: Mapping[str, ArrayLike],
    algorithm: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    h: ArrayLike | Mapping[str, ArrayLike],
    downstream: Downstream | Mapping[str, Downstream],
    *,
    metric: str | ArrayLike | None = None,
    refine: int = 0,
    untrained: tuple[Any, Any] | None = None,
    mask: ArrayLike | None = None,
    groups: Any = None,
    held_out: float = 0.5,
    level: float = 0.9,
    key: Array | None = None,
) -> Interchange:
    """Test whether a network runs an algorithm, by swapping each variable in both.

    An algorithm holds in a layer if the interval of every variable's score is above 0.75. An early
    layer that still has the inputs passes for any linear regrouping of them, so the verdict goes to
    the algorithm that holds in the latest layer, if no other may hold there.

    Args:
        variables: As for `effects`.
        algorithm: A function whose arguments name variables, or a dict of rival ones. It gets NumPy
            arrays for some of the rows or sequences, and gives Y for them, or an integer class.
            An argument `rows` gets their numbers, for any inputs that are not to be swapped.
        h, downstream: As for `effects`; or a dict of each, with the layers in their order.
        metric: As for `effects`. Classes and logits are compared by Hellinger's distance.
        refine: The number of gradient steps for each swap, on 32 fitted rows or sequences each.
        untrained: The (h, downstream) of an untrained network, as a control. `refine` needs it.
        mask, groups, held_out, level, key: As for `effects`.

    Returns:
        An `Interchange`: the `verdict` and its `reason`, and the `score` of each variable.

    Example:
        The network gives a (b + c), from a layer that holds ab and ac.

        >>> import numpy as np, rjax
        >>> a, b, c = np.random.default_rng(0).normal(size=(3, 2000))
        >>> variables = {"a": a, "s": b + c, "ab": a * b, "ac": a * c}
        >>> algorithms = {"add first": lambda a, s: a * s, "multiply first": lambda ab, ac: ab + ac}
        >>> h = np.stack([a * b, a * c], 1)
        >>> rjax.causal.interchange(variables, algorithms, h, lambda h: h.sum(1)).verdict
        'multiply first'
    """
    request, level = checked_request(metric, None), checked_level(level)
    logits, steps = request.metric == "logits", checked_steps(refine, untrained)
    model = from_arrays(h, downstream, mask, logits=logits)
    experiment = Experiment(model, variables, groups, held_out, key)
    algorithms, control = checked_algorithms(algorithm, experiment.names), None
    distance = fitted_metric(model, request, experiment.fitted)

    def tried(experiment: Experiment) -> TrialSwaps:
        probes = experiment.probes(refined=steps > 0)
        swaps = TrialSwaps(experiment, probes, distance, algorithms, steps, Sums())
        for pairs in experiment.pairs(distance):
            for site in model.sites:
                swaps.add(swaps.sums, pairs, site)
        return swaps

    if untrained is not None:
        if not isinstance(untrained, tuple | list) or len(untrained) != 2:
            raise ValueError("untrained must be the pair (h, downstream) of an untrained network")
        real = next(iter(model.sites.values())).positions.grid.mask
        control = tried(experiment.on(from_arrays(*untrained, real, logits=logits)))  # pyright: ignore[reportCallIssue]
    return judged(tried(experiment), control, level)


def checked_steps(refine: Any, untrained: Any) -> int:
    if require_count("refine", refine, 0) and untrained is None:
        raise ValueError(
            "refine needs untrained=, the same network before training: a trained swap shows a "
            "mechanism only if it cannot make one up there"
        )
    return refine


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
        self._variables, self.algorithms, self.sums = experiment.variables, algorithms, sums
        self.layers, self._is_refined, self._swaps = tuple(experiment.model.sites), steps > 0, {}
        for algorithm, site in itertools.product(algorithms, self.layers):
            for name in algorithm.variables:
                swaps = {"score": probes[site].swap(name, algorithm.variables)}
                if steps:
                    better = refined(experiment, site, algorithm, name, probes[site], metric, steps)
                    swaps = {"score": better, "closed_form": swaps["score"]}
                self._swaps[algorithm.name, site, name] = swaps

    def add(self, sums: Sums, pairs: Pairs, site: str) -> None:
        """Run one site's swaps on a batch, and add how near they come to `sums`."""
        variables, real = self._variables[site], pairs.run.y_window.real
        for algorithm in self.algorithms:
            y, intact = pairs.run.finite_y(), algorithm.target(pairs, site, variables)
            for name in algorithm.variables:
                wanted, key = (
                    algorithm.target(pairs, site, variables, name),
                    (algorithm.name, site, name),
                )
                is_new = wanted.labels != intact.labels
                pairs.add(sums, (*key, "idle"), wanted.distances(y, real))
                pairs.add(sums, (*key, "asked"), wanted.differs_from(intact))
                pairs.add(sums, (*key, "new"), is_new)
                pairs.add(sums, (algorithm.name, "has classes"), real & (wanted.metric is None))
                for kind, swap in self._swaps[key].items():
                    moved = pairs.changed(site, swap.change(pairs.differences(site)))
                    pairs.add(sums, (*key, kind), pairs.finite(wanted.distances(moved, real)))
                    hits = library_of(y).argmax(moved, axis=-1) == beside(wanted.labels, y)
                    pairs.add(sums, (*key, kind, "hits"), hits, real & is_new)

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


def judged(swaps: TrialSwaps, control: TrialSwaps | None, level: float) -> Interchange:
    layers = swaps.layers

    def trials(blocks: slice) -> dict[tuple[str, str], Trial]:
        return {
            (algorithm.name, layer): swaps.trial(algorithm, layer, level, blocks)._replace(
                untrained=control and control.trial(algorithm, layer, level, blocks).score
            )
            for algorithm in swaps.algorithms
            for layer in layers
        }

    whole = trials(_ALL)
    choosing, scoring = (whole, whole) if len(layers) == 1 else map(trials, (_CHOOSING, _SCORING))

    def standing(pair: tuple[str, str]) -> tuple[int, float]:
        trial = choosing[pair]
        depth = layers.index(pair[1]) if trial.holds else -1
        return depth, np.nan_to_num(trial.weakest, nan=-np.inf)

    name, layer = best = max(choosing, key=standing)
    where = "" if layers == ("h",) else f" in {layer}"
    return Interchange(
        *_verdict(best, where, scoring, whole, layers), name, layer, *scoring[best], whole
    )


def _verdict(
    best: tuple[str, str],
    where: str,
    scoring: Mapping[tuple[str, str], Trial],
    whole: Mapping[tuple[str, str], Trial],
    layers: tuple[str, ...],
) -> tuple[str, str]:
    (name, layer), trial = best, scoring[best]
    found = f"The weakest swap of {name!r}{where} scores {trial.weakest!r}"
    if all(rival.weakest.high < FAILS for rival in whole.values()):
        return NEITHER, f"No algorithm's swaps all work. {found}, and no other comes closer."
    if math.isnan(trial.weakest.low):
        cause = (
            "no swap changes its output" if math.isnan(trial.weakest) else "the rows are too few"
        )
        return CANNOT_TELL, f"{name!r} has no interval for its scores, since {cause}."
    if trial.weakest.low <= HOLDS:
        remedy = "Bring more rows, name the variables that are missing, or refine the swaps."
        return CANNOT_TELL, f"{found}, which is not surely above {HOLDS}. {remedy}"
    if not trial.holds:
        return CANNOT_TELL, f"{found}, but swaps may work in the untrained network too."
    rivals = {pair: rival for pair, rival in whole.items() if pair[0] != name}
    for (other, place), rival in rivals.items():
        if layers.index(place) >= layers.index(layer) and not rival.weakest.high < HOLDS:
            return CANNOT_TELL, f"{found}, but that of {other!r} scores {rival.weakest!r}."
    earlier = dict.fromkeys(repr(other) for (other, _), rival in rivals.items() if rival.holds)
    return (
        name,
        f"{found}."
        + f" Only in earlier layers, {' and '.join(earlier)} holds too." * bool(earlier),
    )


def _weakest(scores: Mapping[str, Estimate]) -> Estimate:
    ends = [(score, score.low, score.high) for score in scores.values() if not math.isnan(score)]
    return Estimate(*np.min(ends, 0)) if ends else Estimate()

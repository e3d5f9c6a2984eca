"""`interchange`: does a network run an algorithm? Swap each variable in both, and compare."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.causal.algorithms import NEITHER, checked_algorithms
from rjax.causal.estimates import Estimate, Sums, checked_level
from rjax.causal.experiment import Experiment, fitted_metric
from rjax.causal.trials import FAILS, HOLDS, Trial, TrialSwaps
from rjax.causal.variable_effects import CANNOT_TELL
from rjax.inputs.arguments import require_count
from rjax.numerics.pytree import show
from rjax.routing import advice
from rjax.routing.metric import checked_request
from rjax.sites.downstream import Downstream, from_arrays

_ALL, _CHOOSING, _SCORING = slice(None), slice(0, None, 2), slice(1, None, 2)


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
        guesses: What rjax took for padding, repeats and the like. They are in the advice.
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
    guesses: tuple[str, ...]

    def __repr__(self) -> str:
        fields = vars(self) | {"trials": None, "guesses": None, "advice": self.advice()}
        return show("Interchange", **{name: field for name, field in fields.items() if field})

    def advice(self) -> list[str]:
        """What to know before reading the verdict.

        Returns:
            A sentence or two for each thing, with its remedy.
        """
        return advice.spelled(self.guesses)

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
    the algorithm that holds in the latest layer, if no other may hold there. "neither" needs
    evidence against each: a variable that the swaps cannot read or write gives "cannot tell".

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
    open_to = [each.name for each in swaps.algorithms if not swaps.is_refuted(each, level)]
    verdict, reason = _verdict(best, where, scoring, whole, layers, open_to)
    guesses = swaps.experiment.guesses()
    return Interchange(verdict, reason, name, layer, *scoring[best], whole, guesses)


def _verdict(
    best: tuple[str, str],
    where: str,
    scoring: Mapping[tuple[str, str], Trial],
    whole: Mapping[tuple[str, str], Trial],
    layers: tuple[str, ...],
    open_to: Sequence[str],
) -> tuple[str, str]:
    (name, layer), trial = best, scoring[best]
    found = f"The weakest swap of {name!r}{where} scores {trial.weakest!r}"
    if all(rival.weakest.high < FAILS for rival in whole.values()):
        if open_to:
            return CANNOT_TELL, (
                f"{found}. But {open_to[0]!r} gives much the same output as the network, which may "
                "hold its variables where a linear swap cannot read or write them."
            )
        return NEITHER, f"No algorithm's swaps all work. {found}, and no other comes closer."
    if math.isnan(trial.weakest.low):
        cause = (
            "no swap changes its output" if math.isnan(trial.weakest) else "the rows are too few"
        )
        return CANNOT_TELL, f"{name!r} has no interval for its scores, since {cause}."
    if trial.weakest.low <= HOLDS:
        remedy = "Bring more rows, name the variables that are missing, or refine the swaps."
        return CANNOT_TELL, f"{found}, which is not surely above {HOLDS}. {remedy}"
    if not trial.is_supported:
        return CANNOT_TELL, (
            f"{found}, but only once it is refined, which can open a path that the network does "
            "not take by itself."
        )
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

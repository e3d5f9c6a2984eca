"""Which sites carry the change in Y from each input to its counterfactual."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.distances import softmax
from rjax.causal.estimates import BLOCKS, Estimate, Sums
from rjax.causal.experiment import fitted_metric
from rjax.kernels.gradients import Gradients
from rjax.numerics.devices import Tensor, beside, kept_where, library_of, to_host
from rjax.routing import advice
from rjax.routing.metric import Metric, by_row
from rjax.sites import edits
from rjax.sites.inputs import Between, Inputs
from rjax.sites.model import Model, Part, Run
from rjax.sites.names import HEADS

STEPS = 3  # along the path, at which gradients are taken
_FEWEST_DISTINCT = 16
_GOLDEN = (5**0.5 - 1) / 2
_GAP, _RELATIVE_GAP = 0.05, 0.25  # beyond which an estimate and its swap disagree


class Contrast(NamedTuple):
    """How much of the change in Y from the inputs to their counterfactuals goes through one site.

    Attributes:
        estimate: g·(h′ − h), with g averaged along the way, as a share of the whole change.
        swapped: The same share by a real swap, for the sites that were checked.
    """

    estimate: Estimate
    swapped: Estimate | None


class Ranking(dict[str, Contrast]):
    """A dict from each site's name to its `Contrast`, the largest first, by its swap if it has one.

    Attributes:
        guesses: What rjax took for repeats and the like. They are in the advice.
    """

    def __init__(self, contrasts: Any = (), guesses: Sequence[str] = ()) -> None:
        super().__init__(contrasts)
        self.guesses = tuple(guesses)

    def advice(self) -> list[str]:
        """What to know before reading the ranking.

        Returns:
            A sentence or two for each thing, with its remedy.
        """
        return advice.spelled(self.sentences())

    def sentences(self) -> Iterator[str]:
        """The advice before its options are spelled."""
        yield from self.guesses
        if doubtful := [name for name, contrast in self.items() if _disagrees(contrast)]:
            yield (
                f"Gradients and real swaps disagree on {len(doubtful)} of the sites, as on "
                f"{doubtful[0]}. The swaps are what each does alone; sites that stand in for each "
                "other, or saturate, share their effect in the gradients."
            )

    def table(self) -> list[dict[str, Any]]:
        """The ranking as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `site`, with its `estimate` and `swapped`, and the `_low` and `_high`
            end of each. `swapped` is NaN where there was no swap.
        """
        return [
            {"site": name}
            | estimate.columns("estimate")
            | (Estimate() if swapped is None else swapped).columns("swapped")
            for name, (estimate, swapped) in self.items()
        ]


class Checks(NamedTuple):
    """How a ranking is made: gradients at `steps` points, and real swaps `checked` at a time."""

    steps: int
    checked: int
    level: float


def ranked(
    model: Model,
    against: Inputs,
    units: np.ndarray,
    request: Gradients,
    checks: Checks,
    progress: Callable[[str], None] = lambda line: None,
    state: dict[str, Any] | None = None,
) -> Ranking:
    """Rank all sites by gradients, and swap from the top for as long as the two disagree.

    Sequences of one unit share a block of the intervals, and so do pairs that repeat. A journal can
    save the `state` at each call of `progress`.
    """
    live, names = np.flatnonzero(model.live), list(model.sites)
    is_fitted = model.y_width > 1  # one column has only a sign
    metric = fitted_metric(model, request, live, against) if is_fitted else Metric(None, False)
    model = dataclasses.replace(model, sites={**model.entries, **model.sites})
    state, order = {} if state is None else state, model.longest_first(live)
    sums = Sums(state.setdefault("sums", {}))
    pairs = np.hstack([model.inputs.summary(), against.summary()])
    _, firsts, kinds = np.unique(pairs, True, True, axis=0)
    # A few kinds of pair are a population, which the pairs are draws from.
    firsts = np.arange(len(pairs)) if len(firsts) < _FEWEST_DISTINCT else firsts[kinds.ravel()]
    blocks = np.unique(units[firsts], return_inverse=True)[1] % BLOCKS

    def totals(title: str, sites: list[str], terms: Callable[..., Iterator]) -> None:
        def of_batch(part: Part) -> Sums:
            progress(f"{title}: {part.number} of {part.batches}")
            other = model.run(part.sequences, sites, inputs=against)
            run, found = model.run(part.sequences, sites), Sums()
            direction = _direction(run.finite_y(), other.finite_y(), metric)
            for name, values, real in terms(run, other, kept_where(run.y_window.real, direction)):
                found.add(name, values, real, blocks[run.index])
            return found

        stage = " ".join([title, *sites])
        for part, found in model.in_batches(order, of_batch, start=state.get(stage, 0)):
            sums.merge(found)
            state[stage] = part.stop

    def contrast(name: str) -> Contrast:
        estimate, swapped = ((name, kind) for kind in ("estimate", "swapped"))
        checked = sums.share(swapped, "whole", checks.level) if swapped in sums.totals else None
        return Contrast(sums.share(estimate, "whole", checks.level), checked)

    estimates = functools.partial(_estimates, names, against, checks.steps)
    totals("Ranking by gradients", list(model.sites), estimates)
    if not sums.total("whole"):
        raise ValueError("y is the same for against as for the inputs, so there is nothing to rank")
    names = sorted(names, key=lambda name: -abs(sums.total((name, "estimate"))))
    queues = [[name for name in names if (HEADS in name) == is_head] for is_head in (False, True)]
    while top := [name for queue in queues for name in queue[: checks.checked]]:
        totals("Checking by swaps", top, functools.partial(_swaps, against))
        doubtful = (q for q in queues if any(_disagrees(contrast(n)) for n in q[: checks.checked]))
        queues = [queue[checks.checked :] for queue in doubtful]
    found = sorted(((name, contrast(name)) for name in names), key=lambda pair: -_size(pair[1]))
    repeats = np.sum(firsts != np.arange(len(firsts)))
    guesses = [f"{repeats:,} pairs repeat earlier ones, and count for no further evidence."]
    guesses *= bool(repeats)
    if checks.steps and model.inputs.tokens is not None and not model.entries:
        guesses.append(
            "No layer was found that embeds the tokens, so the gradients are those at the inputs, "
            "and miss what saturates."
        )
    return Ranking(found, guesses)


def _size(contrast: Contrast) -> float:
    return abs(contrast.estimate if contrast.swapped is None else contrast.swapped)


def _disagrees(contrast: Contrast) -> bool:
    estimate, swapped = contrast
    return swapped is not None and abs(estimate - swapped) > _GAP + _RELATIVE_GAP * abs(swapped)


def _estimates(
    names: Sequence[str], against: Inputs, steps: int, run: Run, other: Run, direction: Tensor
) -> Iterator[tuple]:
    yield "whole", _along(direction, other.y, run.y), run.y_window.real
    for point in _path(names, against, steps, run, other):
        for name, gradient in point.vjp(direction).items():
            terms = library_of(gradient).sum(
                gradient * (other.rows(name) - run.rows(name)), axis=-1
            )
            yield (name, "estimate"), terms / max(steps, 1), run.window_of(name).real
        del point  # so that its graph is freed before the next is made


def _path(names: Sequence[str], against: Inputs, steps: int, run: Run, other: Run) -> Iterator[Run]:
    """Run at points between the inputs and their counterfactuals, or between tokens' embeddings.

    Each pair has its points at an offset of its own, so together they miss no sharp turn.
    """
    model, offsets = run.model, (0.5 + _GOLDEN * np.arange(len(run.model.inputs))) % 1
    changes = ((name, other.rows(name) - run.rows(name)) for name in model.entries)
    entry = next(((n, c) for n, c in changes if to_host(library_of(c).any(c != 0))), None)
    for step in range(max(steps, 1)):
        shares = (step + offsets) / steps if steps else 0 * offsets
        if entry is None:
            between = Between(model.inputs, against, shares)
            yield model.run(run.index, names, gradients=True, inputs=between)
        else:
            name, change = entry
            edit = edits.add(change * beside(shares[run.index, None, None], change))
            yield run.edited({name: edit}, gradients=names)


def _swaps(against: Inputs, run: Run, other: Run, direction: Tensor) -> Iterator[tuple]:
    for name in run.names:
        is_known = run.model.carries_all(name, against)
        moved = other if is_known else run.edited({name: edits.swap(other.rows(name))})
        y = moved.finite_y(" after a swap")
        yield (name, "swapped"), _along(direction, y, run.y), run.y_window.real


def _direction(y: Tensor, other: Tensor, metric: Metric) -> Tensor:
    """Return c, where c·(y′ − y) is their distance: for logits, the symmetric KL divergence."""
    if metric.logits:
        return softmax(other) - softmax(y)
    return library_of(y).sign(other - y) if y.shape[-1] == 1 else metric.times(other - y)


def _along(direction: Tensor, new: Tensor, old: Tensor) -> Tensor:
    def of_rows(direction: Tensor, new: Tensor, old: Tensor) -> Tensor:
        with np.errstate(invalid="ignore"):  # padding and masked logits
            return xp.sum(xp.where(direction == 0, 0, direction * (new - old)), axis=1)

    xp = library_of(direction)
    return by_row(of_rows, direction, new, old)

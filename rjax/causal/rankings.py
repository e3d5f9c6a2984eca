"""Which sites carry the change in Y from each input to its counterfactual."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.changes import Changes, along
from rjax.causal.dictionaries import Dictionary
from rjax.causal.estimates import BLOCKS, Estimate, Sums, shares_of, with_margin
from rjax.numerics.devices import library_of
from rjax.routing import advice
from rjax.sites import edits
from rjax.sites.names import HEADS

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


def ranked(changes: Changes, checks: Checks, dictionaries: Mapping[str, Dictionary]) -> Ranking:
    """Rank all sites by gradients, and swap from the top for as long as the two disagree.

    The features of a site that has a dictionary are ranked too.
    """
    model, sums, blocks = changes.model, changes.sums, changes.units % BLOCKS
    live, sites = np.flatnonzero(model.live), [n for n in model.sites if n not in model.entries]

    def estimates(index: np.ndarray) -> Sums:
        (run, other, direction), found = changes.runs(index, list(model.sites)), Sums()
        found.add("whole", along(direction, other.y, run.y), run.y_window.real, blocks[index])
        for site, gradient in changes.gradients(run, other, direction, sites, checks.steps).items():
            rows, real = (run.rows(site), other.rows(site)), run.window_of(site).real
            terms = library_of(gradient).sum(gradient * (rows[1] - rows[0]), axis=-1)
            found.add((site, "estimate"), terms, real, blocks[index])
            if site in dictionaries:
                terms = dictionaries[site].terms(*rows, gradient, real)
                found.add((site, "features"), terms[:, None], np.ones(1, bool), blocks[index])
        return found

    def swaps(names: Sequence[str], index: np.ndarray) -> Sums:
        read = list(dict.fromkeys(features.get(name, (name,))[0] for name in names))
        (run, other, direction), found = changes.runs(index, read), Sums()
        for name in names:
            site, feature = features.get(name, (name, None))
            new = other.rows(site)
            if feature is not None:
                new = dictionaries[site].swapped(run.rows(site), new, feature)
            is_known = feature is None and model.carries_all(site, changes.against)
            y = (other if is_known else run.edited({site: edits.swap(new)})).finite_y(
                " after a swap"
            )
            found.add(
                (name, "swapped"), along(direction, y, run.y), run.y_window.real, blocks[index]
            )
        return found

    def contrast(name: str) -> Contrast:
        is_checked = (key := (name, "swapped")) in sums.totals
        return Contrast(
            shares[name], sums.share(key, "whole", checks.level) if is_checked else None
        )

    changes.add("Ranking by gradients", live, estimates)
    if not sums.total("whole"):
        raise ValueError("y is the same for against as for the inputs, so there is nothing to rank")
    shares = {site: sums.share((site, "estimate"), "whole", checks.level) for site in sites}
    features: dict[str, tuple[str, int]] = {}
    for site, dictionary in dictionaries.items():
        terms = sums.by_block((site, "features"))
        names, found = (
            dictionary.names(site, terms.shape[1]),
            shares_of(terms, sums.by_block("whole")[:, None], checks.level),
        )
        shares |= zip(names, map(with_margin, *found), strict=True)
        features |= {name: (site, number) for number, name in enumerate(names)}

    queues: Any = {}
    for name in sorted(shares, key=lambda name: -abs(shares[name])):
        queues.setdefault((name in features, HEADS in name), []).append(name)
    queues = list(queues.values())
    while top := [name for queue in queues for name in queue[: checks.checked]]:
        changes.add("Checking by swaps", live, functools.partial(swaps, top), " ".join(top))
        doubtful = (q for q in queues if any(_disagrees(contrast(n)) for n in q[: checks.checked]))
        queues = [queue[checks.checked :] for queue in doubtful]
    guesses = list(changes.guesses)
    if checks.steps and model.inputs.tokens is not None and not model.entries:
        guesses.append(
            "No layer was found that embeds the tokens, so the gradients are those at the inputs, "
            "and miss what saturates."
        )
    return Ranking(
        sorted(((n, contrast(n)) for n in shares), key=lambda pair: -_size(pair[1])), guesses
    )


def _size(contrast: Contrast) -> float:
    return abs(contrast.estimate if contrast.swapped is None else contrast.swapped)


def _disagrees(contrast: Contrast) -> bool:
    estimate, swapped = contrast
    return swapped is not None and abs(estimate - swapped) > _GAP + _RELATIVE_GAP * abs(swapped)

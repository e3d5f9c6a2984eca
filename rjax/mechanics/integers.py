"""Telling whether the integers of a series are amounts or the names of symbols.

Neighbouring amounts are about as common as each other, and have similar futures. Neighbouring
names need have neither in common.
"""

from typing import Literal

import numpy as np

Reading = Literal["amounts", "symbols", "either", "unclear"]

_FEW_KINDS = 4  # no order shows in so few, and as symbols they lose nothing
_BINS = 12  # fewer values than this have too few neighbours to compare
_MOST_COLUMNS = 64
_SURE = 4.0  # standard errors
_OFTEN = 5  # a value seen this many times is no stray from a tail


def reading(values: np.ndarray) -> Reading:
    """Judge a series of shape (steps, d) by a vote of its columns."""
    votes = [_of_column(column) for column in values.T[:: 1 + values.shape[1] // _MOST_COLUMNS]]
    amounts, symbols = votes.count("amounts"), votes.count("symbols")
    if amounts > 4 * symbols:
        return "amounts"
    if not amounts and symbols >= votes.count("unclear"):
        return "symbols"
    return "unclear"


def _of_column(column: np.ndarray) -> Reading:
    kinds, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(kinds) <= _FEW_KINDS:
        return "either"
    offsets = kinds.astype(np.uint64) - kinds[:1].astype(np.uint64)  # wraps to the true distance
    places = (offsets // np.gcd.reduce(offsets)).astype(float)
    closed = counts.min() >= _OFTEN  # amounts nearly always have some rare values
    if closed and len(np.unique(codes[:-1] * len(kinds) + codes[1:])) == len(kinds):
        return "symbols"  # a fixed cycle

    # A symbol that tends to repeat is near itself in any order, so only changes are evidence.
    changes = codes[np.append(True, codes[1:] != codes[:-1])]
    ranks, chance = (np.cumsum(counts) - counts / 2) / len(codes), len(changes) ** -0.5
    many, dense = len(kinds) > _BINS, places[-1] < 2 * len(kinds)
    drift = _correlation(ranks[changes], 1)
    drifts = drift > max(0.3, _SURE * chance) and not _bends(changes, ranks)
    if _is_rough(places, np.bincount(changes)) if many else not dense and counts.max() > _OFTEN:
        return "amounts" if many and dense and drifts and drift > 0.6 else "symbols"

    alike, alike_error = _predictability(changes, ranks, 1)
    own, own_error = _predictability(changes, ranks, 0)
    smooth = many and alike > max(_SURE * alike_error, 0.01, 0.6 * (own - 2 * own_error))
    shape = _by_histogram(places, counts)
    if shape == "symbols" and many and counts.argmax() == 0:  # counts that are often switched off
        shape = _by_histogram(places[1:] - places[1], counts[1:], peak_inside=True)
    if smooth or drifts:
        # Positions on a ring or a line are as good a guess if all are common, or if they are few.
        evident = (many and not (closed and counts.max() < 3 * counts.min())) or shape == "amounts"
        return "amounts" if evident else "unclear"
    named = own / 2 - max(alike, 0) > _SURE * np.hypot(own_error / 2, alike_error)
    if named if many else _bends(codes, ranks):
        return "symbols"
    lags = range(1, min(_BINS, len(changes) // 2))
    hint = any(_correlation(ranks[changes], lag) > 0.1 + 3 * chance for lag in lags)
    hint = hint and many and not closed
    if shape != "symbols":
        return "amounts" if hint else shape
    return "unclear" if hint or (counts == 1).sum() > len(codes) / 2 else "symbols"


def _correlation(series: np.ndarray, lag: int) -> float:
    centered = series - series.mean()
    return centered[lag:] @ centered[:-lag] / (centered @ centered)


def _bends(codes: np.ndarray, ranks: np.ndarray) -> bool:
    """Whether a straight line misses much of what each value says about the next one's rank."""
    following = ranks[codes[1:]] - ranks[codes[1:]].mean()
    counts, sums = np.bincount(codes[:-1]), np.bincount(codes[:-1], following)
    total = following @ following
    between = (sums**2 / np.maximum(counts, 1)).sum()
    straight = total * _correlation(ranks[codes], 1) ** 2
    by_chance = (total - between) / max(len(following) - len(counts), 1) * len(counts)
    noise = by_chance * (1 + _SURE * (2 / len(counts)) ** 0.5)
    return len(following) > 2 * len(counts) and between - straight > noise + straight / 2


def _predictability(codes: np.ndarray, ranks: np.ndarray, apart: int) -> tuple[float, float]:
    """Correlate what follows two values that are `apart` in their order; also give the error.

    What follows is seen through some cosines of its rank, so the dependence need not be linear.
    """
    waves = np.cos(np.pi * ranks[codes[1:], None] * np.arange(1, 4))
    waves = (waves - waves.mean(0)) / np.maximum(waves.std(0), 1e-9)
    counts = np.bincount(codes[:-1], minlength=len(ranks))
    sums, squares = (
        np.stack([np.bincount(codes[:-1], wave, len(ranks)) for wave in each.T], 1)
        for each in (waves, waves**2)
    )
    if apart:
        products, pairs = sums[apart:] * sums[:-apart], counts[apart:] * counts[:-apart]
    else:
        products, pairs = sums**2 - squares, counts * (counts - 1)
    # Common values count for more, but not for so much that one of them decides.
    weights = np.minimum(pairs, _OFTEN**2)
    if not weights.any():
        return 0.0, np.inf
    terms, weights = products.mean(1) / np.maximum(pairs, 1), weights / weights.sum()
    mean = weights @ terms
    by_chance = (weights**2 / np.maximum(pairs, 1)).sum() * (2 - apart) / 3
    return mean, max(by_chance, weights**2 @ (terms - mean) ** 2) ** 0.5


def _is_rough(places: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a value recurs far more often than its neighbour occurs, as scattered ids do."""
    counts = counts.astype(float)
    counts[[0, -1]] = np.minimum(counts[[0, -1]], counts[[1, -2]])  # amounts may be clipped
    same = counts @ (counts - 1)
    adjacent = counts[1:] * counts[:-1] @ (np.diff(places) == 1)
    return adjacent < 0.6 * same - 2 * _SURE * same**0.5


def _by_histogram(places: np.ndarray, counts: np.ndarray, *, peak_inside: bool = False) -> Reading:
    """Counts have one peak and thin out above it."""
    span = places[-1] + 1
    bins = int(min(span, _BINS))
    edges = np.ceil(np.linspace(0, span, bins + 1))
    heights = np.histogram(places, edges, weights=counts)[0] * span / bins / np.diff(edges)
    roots = np.sqrt(heights)  # each has a standard error of ½
    outline = np.minimum(np.maximum.accumulate(roots), np.maximum.accumulate(roots[::-1])[::-1])
    low = roots < min(roots.max() - 0.75 * _SURE, roots.max() / 2)
    thin = low[-2:].any() and counts[-1] <= 3 + counts.max() / 50
    if (outline - roots).max() > _SURE / 2 or not thin:
        return "symbols"
    if low[0] or peak_inside:
        return "amounts" if low[0] else "symbols"
    # Ids in order of frequency fall from the start too, but with a tail that is heavier than a
    # geometric one. Poisson counts have a lighter one.
    mean = np.average(places, weights=counts)
    excess = (np.average((places - mean) ** 2, weights=counts) - mean) / mean**2
    return "amounts" if excess < 0.6 else "unclear" if excess < 1.25 else "symbols"

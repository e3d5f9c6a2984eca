"""How rows depend on each other, where the user has not said: by their order, or by repeating.

Either makes independent views look related, once rows are split and permuted one by one.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.inputs.rows import Rows
from rjax.numerics import linalg
from rjax.numerics.backend import (
    compiled,
    evaluate_now,
    in_passes,
    is_traced,
    scatter,
    to_numpy,
    xp,
)
from rjax.numerics.grids import map_grid
from rjax.numerics.hashing import first_copies, joint_hashes, row_hashes
from rjax.numerics.linalg import matmul
from rjax.numerics.sharding import RowSplit, gathered, on_shards, take_rows
from rjax.routing.options import is_outer

FIRST_ROWS = 8192  # in which neighbours are compared
_FEWEST_ROWS = 48  # with fewer, stretches would leave nothing to test on
_BLOCKS = (2, 8, 32, 128)
_SURE = 3.5  # standard errors
_FEW_VALUES, _FEWEST_DISTINCT = 40, 16
_SHORTEST_CLASS = 4
_RARE = 500  # fewer pairs of copies than one in so many rows are chance, and do no harm


class Dependence(NamedTuple):
    """What was found. A field is None if that is known not to be there, and may be traced.

    Attributes:
        serial: Neighbouring rows are alike.
        first: For each row, or each group if there are groups, the first one that it repeats.
    """

    serial: Any = None
    first: Any = None


class ViewSample(NamedTuple):
    """A view's hash for each row, and a function that gives its `FIRST_ROWS`."""

    hashes: Any
    head: Callable[[], Any]
    holds_labels: bool


def dependence_in(rows: Rows, shifts: bool) -> Dependence:
    """That of checked rows. A series, and a group for each row, are the user's word on it."""
    if shifts or is_traced(rows.groups) or rows.group_count == len(rows):
        return Dependence()
    own = rows.but(covariates=None, layout=None, origins={}, names={}, valid=True)
    return settled(evaluate_now(_dependence_in, own))


def settled(found: Dependence) -> Dependence:
    """With None for what is known not to be there."""
    if is_traced(found):
        return found
    serial, first = to_numpy(found)
    repeats = first is not None and (first != np.arange(len(first))).any()
    return Dependence(True if serial else None, first if repeats else None)


def find_dependence(
    views: Mapping[str, ViewSample],
    live: Any,
    groups: Any = None,
    count: int = 0,
    *,
    in_order: bool = True,
) -> Dependence:
    """Among `count` groups, or rows that are not `in_order`, only repeats are looked for."""
    hashes, inner = (
        xp.stack([v.hashes for v in views.values()]),
        np.array([not is_outer(n) for n in views]),
    )
    if groups is not None:
        hashes, live = _group_hashes(hashes, live, groups, count)
    firsts = map_grid(lambda view: first_copies(hashes[view], live), (len(views),), len(views))
    places = np.arange(len(live), dtype=np.int32)
    distinct, present = ((firsts == places) & live).sum(1), live.sum()
    repeated = present >= 3 * distinct
    if groups is not None:
        labels = np.array([view.holds_labels for view in views.values()])
        discrete = labels | ((distinct <= _FEW_VALUES) & repeated)
        return Dependence(None, _repeats(hashes, firsts, distinct, discrete, inner))

    kinds = [_kind(view.head(), view.holds_labels) for view in views.values()]
    whole, coded, ids = (xp.stack(each) for each in zip(*kinds, strict=True))
    discrete = ids | (coded & repeated) | ((distinct <= _FEW_VALUES) & (whole | repeated))
    first = _repeats(hashes, firsts, distinct, discrete, inner)
    if len(live) < _FEWEST_ROWS or not in_order:
        return Dependence(None, first)
    classes = _sorted_classes(hashes[:, :FIRST_ROWS], firsts[:, :FIRST_ROWS], whole)
    # Rows that repeat are dealt with as such, and would pass for a series if they were neighbours.
    counted = (live & (first == places))[:FIRST_ROWS]
    parts = in_passes(list(views.values()))
    alike = xp.concatenate(
        [_are_serial([v.head() for v in part], counted, classes) for part in parts]
    )
    return Dependence((alike & inner).any() & (alike.sum() > 1), first)


def may_repeat(hashes: np.ndarray) -> bool:
    """False if a view cannot be one whose repeats count. It sorts `hashes` in place."""
    hashes.sort()
    distinct, by_chance = 1 + np.count_nonzero(hashes[1:] != hashes[:-1]), len(hashes) ** 2 / 2**33
    return bool(distinct > 1 and len(hashes) - distinct > 3 * by_chance)


def _group_hashes(hashes: Array, live: Array, groups: Array, count: int) -> tuple[Array, Array]:
    """Each view's hash for each group, and which groups are live.

    Where each group's rows lie together they are a sequence, and their order counts.
    """
    filled = scatter(xp.zeros(count, np.int32), groups, live.astype(np.int32), add=True) > 0
    ranks = xp.cumsum(live.astype(np.int32))
    latest = groups[linalg.running_max(xp.where(live, xp.arange(len(live)), 0))]
    starts = live & ((latest != xp.roll(latest, 1)) | (ranks == 1))
    steps = ranks - linalg.running_max(xp.where(starts, ranks, 0))
    steps = xp.where(starts.sum() == filled.sum(), steps, 0).astype(np.uint32)
    placed = joint_hashes((hashes * (joint_hashes(steps[:, None]) | 1))[..., None])
    totals = xp.zeros((count, len(hashes)), np.uint32)
    return scatter(totals, groups, xp.where(live, placed, 0).T, add=True).T, filled


def _are_serial(views: list[Array], live: Array, classes: Array) -> Array:
    """For each view, whether sums of neighbouring rows, or of their norms, vary too much.

    `classes` has each row's class, by its first row. Only what varies within a class counts.
    """
    counted, origin = live.astype(np.float32)[:, None], xp.argmax(live)
    rows = xp.hstack([view.astype(np.float32) for view in views])
    rows = (rows - rows[origin]) * counted
    # A few extreme rows would be all that the sums showed.
    scores = xp.clip(
        _standardized(rows / linalg.unit_of(xp.abs(rows).max(0)), counted, classes), -4, 4
    )
    owners = np.repeat(np.arange(len(views)), [view.shape[1] for view in views])
    members = np.eye(2 * len(views), dtype=np.float32)[np.r_[owners, len(views) : 2 * len(views)]]
    norms = linalg.safe_sqrt(matmul(scores**2, members[: len(owners), : len(views)]))
    varies = xp.max(norms, 0) - xp.min(xp.where(counted > 0, norms, np.inf), 0) > 1e-3 * norms.max(
        0
    )
    both = _standardized(xp.hstack([scores, xp.where(varies, norms, 0)]), counted, classes)
    # Rows that count may lie together, and then meet more often than random pairs do.
    return (_excess(both, members) * xp.sqrt(counted.mean()) > _SURE).reshape(2, -1).any(0)


@compiled()
def _dependence_in(rows: Rows) -> Dependence:
    def sample(name: str, view: Array) -> ViewSample:
        head = _first_rows(view, rows.split) if rows.groups is None else view
        return ViewSample(row_hashes(view), lambda: head, name in rows.labels)

    live = xp.ones(len(rows), bool) if rows.weights is None else gathered(rows.weights) > 0
    views = {name: sample(name, view) for name, view in rows.views.items()}

    def find(_: tuple, live: Array) -> Dependence:
        return find_dependence(views, live, rows.groups, rows.group_count)

    return on_shards(find, rows.split and rows.split.whole(), live)


def _first_rows(view: Array, split: RowSplit | None) -> Array:
    if split is None:
        return view[:FIRST_ROWS]
    index = np.arange(min(len(view), FIRST_ROWS))
    return on_shards(lambda axes, part: take_rows(part, xp.asarray(index), axes), split, view)


def _kind(rows: Array, holds_labels: bool) -> tuple[Array, Array, Array]:
    """Whether the entries are whole numbers; rows are codes for classes; and they are ids."""
    rows, single = rows.astype(np.float32), rows.shape[1] == 1
    whole = xp.all(rows == xp.round(rows)) | holds_labels
    one_hot = xp.all((rows != 0).sum(1) <= 1)
    return whole, (whole & one_hot) | holds_labels, xp.asarray(holds_labels and single)


def _repeats(
    hashes: Array, firsts: Array, distinct: Array, discrete: Array, inner: np.ndarray
) -> Array:
    """The first copy of each row, in the view that shares most repeats with one it is paired with.

    Equal rows of a `discrete` view are draws of one class, and so is whatever it determines.
    """
    places = xp.arange(firsts.shape[1], dtype=np.int32)
    repeats, paired = (firsts != places).sum(1), inner[:, None] != inner
    shared = xp.stack([((hashes[:, own] == hashes) & (own != places)).sum(1) for own in firsts])
    shares = (10 * shared >= 9 * repeats[:, None]) & (distinct > 1)
    explained = (shares & discrete & (10 * distinct >= 9 * distinct[:, None])).any(1)
    usable = (shares & paired).any(1) & ~discrete & ~explained & (distinct >= _FEWEST_DISTINCT)
    first = firsts[xp.argmax(xp.where(usable, repeats, -1))]
    copies = scatter(xp.zeros(len(first), np.float32), first, 1, add=True)
    return xp.where(
        usable.any() & (_RARE * xp.sum(copies * (copies - 1)) > 2 * len(first)), first, places
    )


def _sorted_classes(hashes: Array, firsts: Array, whole: Array) -> Array:
    """For each row, the first of its class, if the rows are sorted by a view of whole numbers."""
    places = xp.arange(hashes.shape[1], dtype=np.int32)
    changes = (hashes != xp.roll(hashes, 1, 1)) & (places > 0)
    is_sorted = (~changes | (firsts == places)).all(1) & whole
    is_sorted &= _SHORTEST_CLASS * changes.sum(1) < len(places)
    return linalg.running_max(xp.where((changes & is_sorted[:, None]).any(0), places, 0))


def _standardized(rows: Array, counted: Array, classes: Array) -> Array:
    """Z-scores about each class's mean, and 0 for a row that is not counted."""
    ends = linalg.running_min(
        xp.where(xp.roll(classes, -1) != classes, xp.arange(len(rows)), len(rows) - 1)[::-1]
    )[::-1]

    def by_class(values: Array) -> Array:
        totals = xp.cumsum(values, 0)
        return totals[ends] - (totals - values)[classes]

    rows = (rows - matmul(counted[:, 0], rows) / linalg.nonzero(counted.sum())) * counted
    left = (rows - by_class(rows) * linalg.safe_reciprocal(by_class(counted))) * counted
    variances = xp.mean(left**2, 0)
    return left * xp.where(variances > 1e-6 * xp.mean(rows**2, 0), linalg.rsqrt(variances), 0)


def _excess(scores: Array, members: np.ndarray) -> Array:
    """The most standard errors by which products of rows within blocks exceed 0.

    It goes by sets of columns, which `members` marks.
    """
    count, squares = len(scores), scores**2
    apart = scores[np.random.RandomState(0).permutation(count)]
    unrelated = xp.mean(matmul(apart[1:] * apart[:-1], members) ** 2, 0)
    # The variance of a product of unrelated rows, which sparse rows would seem not to have.
    variance = xp.maximum(unrelated, matmul(squares.mean(0) ** 2, members))
    # A series that alternates is alike at a lag of two.
    found = [xp.sum(scores[2:] * scores[:-2], 0) / math.sqrt(count)]
    for size in (size for size in _BLOCKS if 8 * size <= count):
        used = count - count % size
        sums = scores[:used].reshape(-1, size, scores.shape[1]).sum(1)
        found.append(
            (xp.sum(sums**2, 0) - squares[:used].sum(0)) / math.sqrt(2 * used * (size - 1))
        )
    return matmul(xp.stack(found), members).max(0) * linalg.rsqrt(linalg.nonzero(variance))

"""More landmarks for the default method, until its modes are close to the exact ones."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from rjax.inputs.rows import Rows
from rjax.numerics.backend import is_traced
from rjax.routing.options import Options, make_plan, role_of
from rjax.solvers.interface import LARGEST_SHORTFALL, PairDiagnostics

T = TypeVar("T")
# Each pair of views that was solved, with the roles of its outer and its inner view, as "xh".
Pairs = Iterable[tuple[str, PairDiagnostics]]

_EXACT_FROM = 4  # with a landmark for every so many rows, the exact solver is as quick
_MOST_WORK = 2**44  # rows × landmarks², or about half an hour on two cores
_MOST_ON_A_MESH = 4096  # free memory differs between processes, which must all choose alike


def routing_pairs(found: Any) -> Pairs:
    return [("xh", found.encoder), ("yh", found.decoder)]


def refined(
    solve: Callable[[Options], T],
    rows: Rows,
    options: Options,
    pairs_of: Callable[[T], Pairs] = routing_pairs,
) -> T:
    """`solve(options)`, and again with more landmarks while that is needed and memory allows."""
    widths: dict[str, int] = {}
    for name, view in rows.views.items():
        widths[role_of(name)] = max(view.shape[1], widths.get(role_of(name), 0))
    most = len(rows) if rows.split is None else _MOST_ON_A_MESH
    return refined_for(solve, len(rows), widths, options, pairs_of, most_landmarks(len(rows), most))


def most_landmarks(rows: int, most: int) -> int:
    return min(rows, most, math.isqrt(_MOST_WORK // rows))


def refined_for(
    solve: Callable[[Options], T],
    rows: int,
    widths: Mapping[str, int],
    options: Options,
    pairs_of: Callable[[T], Pairs],
    most: int,
) -> T:
    """`refined` from the shapes alone. A `most` below `rows` rules out the exact solver."""
    found = solve(options)
    while not is_traced(pairs := [pair for _, pair in pairs_of(found)]):
        if not any(np.any(pair.too_few_landmarks) for pair in pairs):
            break
        for more in _next_options(rows, widths, options, _shortfalls(pairs_of(found)), most):
            try:
                found, options = solve(more), more
                break
            except MemoryError:  # raised from the shapes, before any work
                continue
        else:
            break
    return found


def _shortfalls(pairs: Pairs) -> dict[str, float]:
    """The worst of each role, among the pairs that lack landmarks."""
    worst: dict[str, float] = {}
    for roles, pair in pairs:
        lacking = np.asarray(pair.shortfall)[np.asarray(pair.too_few_landmarks)]
        for role, own in zip(roles, lacking.reshape(-1, 2).max(0, initial=0), strict=True):
            worst[role] = max(float(own), worst.get(role, 0))
    return worst


def _next_options(
    rows: int, widths: Mapping[str, int], options: Options, shortfalls: dict[str, float], most: int
) -> list[Options]:
    """What to try next, the best first."""
    plans = make_plan(rows, widths, options).views
    lacking = {
        r: s for r, s in shortfalls.items() if s > LARGEST_SHORTFALL / 3 and plans[r].is_default
    }
    doubled = {role: 2 * plans[role].size for role in lacking}
    bold = {r: size * (1 + (lacking[r] > 3 * LARGEST_SHORTFALL)) for r, size in doubled.items()}
    tries = [
        sizes for sizes in (bold, doubled) if sizes and max(sizes.values()) <= min(most, rows - 1)
    ]
    if most == rows and bold and _EXACT_FROM * max(bold.values()) >= rows:
        tries.insert(0, dict.fromkeys(widths, rows))
    return [
        options.but(landmarks=tuple((dict(options.landmarks) | each).items())) for each in tries
    ]

"""Parts of the rows to fit on and to test on, which keep dependent rows together."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.checks import evaluate_now
from rjax.numerics.control import is_traced
from rjax.stats.groups import group_codes


class Part(NamedTuple):
    """Positions of rows, padded to a static length with rows of weight 0."""

    rows: Array
    weights: Array


def concrete_codes(groups: Any, rows: int) -> np.ndarray | None:
    if is_traced(groups):
        raise ValueError(
            "groups sets the sizes of the split, so it cannot be traced; close over it"
        )
    return None if groups is None else np.asarray(group_codes(groups, rows)[0])


def independent_units(groups: Any, shifts: bool, rows: int) -> np.ndarray:
    """For each row, the number of its unit: itself, its group, or one of √N stretches of series."""
    codes = concrete_codes(groups, rows)
    if not shifts:
        return np.arange(rows) if codes is None else codes
    places = np.arange(rows) if codes is None else np.argsort(np.argsort(codes, kind="stable"))
    return places * math.isqrt(rows) // rows


def split_rows(
    key: Array, rows: int, codes: np.ndarray | None, shifts: bool, held_out: float
) -> tuple[Array, Array]:
    """The positions of the rows to fit on and to test on, each in rising order."""
    if not isinstance(held_out, float) or not 0 < held_out < 1:
        raise ValueError(f"held_out must be a static share between 0 and 1, not {held_out!r}")
    fitted, tested = evaluate_now(lambda key: _split(key, rows, codes, bool(shifts), held_out), key)
    if min(len(fitted), len(tested)) < 2:
        cause = f"{rows} rows" if codes is None else f"{rows} rows in {codes.max() + 1} groups"
        raise ValueError(f"{cause} cannot be split into two parts of at least 2 rows")
    return fitted, tested


def fold_parts(
    key: Array, units: np.ndarray, folds: int, shifts: bool, weights: Array
) -> list[tuple[Part, Part]]:
    """For each fold, the other rows and its own. A series is cut into stretches, in order."""
    lengths = np.bincount(units)
    if len(lengths) < folds or len(units) < 2 * folds:
        raise ValueError(
            f"{folds} folds need as many groups and twice as many rows, "
            f"not {len(lengths)} and {len(units)}"
        )
    turns = np.arange(len(lengths))
    if shifts:
        dealt = numbers = turns * folds // len(lengths)
        sizes = np.bincount(dealt, lengths).astype(int)
    else:
        dealt = turns % folds
        sizes = np.bincount(dealt, -np.sort(-lengths)).astype(int)
        numbers = jnp.asarray(dealt)[jnp.argsort(_longest_first(key, lengths))]
    own = [numbers[units] == fold for fold in range(folds)]
    most_fitted, most_tested = len(units) - int(sizes.min()), int(sizes.max())
    return [(gather(~m, weights, most_fitted), gather(m, weights, most_tested)) for m in own]


@jax.jit(static_argnums=2)
def gather(chosen: Array, weights: Array, size: int) -> Part:
    rows = jnp.argsort(~chosen, stable=True)[:size]
    return Part(rows, jnp.where(chosen[rows], weights[rows], 0))


def take(array: Any, index: Array | np.ndarray) -> Any:
    if array is None:
        return None
    if isinstance(array, Array) or is_traced(index):
        return jnp.asarray(array)[index]
    return np.asarray(array)[np.asarray(index)]


def _split(
    key: Array, rows: int, codes: np.ndarray | None, shifts: bool, share: float
) -> tuple[Array, Array]:
    if codes is None:
        count = round(rows * share)
        order = jnp.arange(rows)[::-1] if shifts else jax.random.permutation(key, rows)
        return jnp.sort(order[count:]), jnp.sort(order[:count])

    # Groups are dealt out in order of length, so the parts are alike and their sizes are static.
    lengths = np.bincount(codes)
    dealt = np.diff(np.floor(np.arange(len(lengths) + 1) * share + 0.5)) > 0
    count = int(-np.sort(-lengths)[dealt].sum())
    is_tested = jnp.zeros(len(lengths), bool).at[_longest_first(key, lengths)].set(dealt)[codes]
    order = jnp.argsort(~is_tested, stable=True)
    return order[count:], order[:count]


def _longest_first(key: Array, lengths: np.ndarray) -> Array:
    return jnp.lexsort((jax.random.bits(key, lengths.shape, jnp.uint32), jnp.asarray(-lengths)))

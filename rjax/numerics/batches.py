"""Passes over rows in batches, so that working memory does not grow with their number."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from rjax.numerics import backend
from rjax.numerics.backend import on_host, xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.sharding import Axes, first_position, merge_across, part_count, sum_across

T = TypeVar("T")

BATCH_ROWS = 4096
_FEWEST_SHARED = 1024  # with fewer, merging a batch's moments costs as much as taking them
_SHORTEST = 128
_PAIRWISE_ELEMENTS = 2**22
_CACHED_ELEMENTS = 2**17
_HOST_ELEMENTS = 2**20  # with fewer, Python's own time shows


class Batch(NamedTuple):
    """Rows, their weights and their positions. A row that was already seen has weight 0."""

    rows: Any
    weights: Array
    positions: Array


def fold_batches(
    summarize: Callable[[Batch], T],
    merge: Callable[[T, T], T] | None,
    rows: Any,
    weights: Array | None,
    dtype: DTypeLike,
    axes: Axes = (),
    *,
    limit: int | None = None,
    threads: int | None = None,
) -> T:
    """Merge the summaries of all batches of `rows`, a pytree of aligned arrays.

    `weights` sum to 1, and None is uniform. A `merge` of None adds; for any other, a summary of
    zeros must be neutral. With `axes`, the rows and weights are this device's, and the result
    covers all devices'. On the host, up to `threads` stretches of rows are folded side by side.
    """
    total = len(jax.tree.leaves(rows)[0])
    count, size = _even_batches(total, limit)
    first, uniform = first_position(total, axes), 1 / (total * part_count(axes))
    join: Any = merge or functools.partial(jax.tree.map, xp.add)

    def summary(number: Any) -> T:
        start = xp.minimum(number * size, total - size)
        index = start + xp.arange(size, dtype=start.dtype)
        batch, share = _slice((rows, weights), start, size)
        unseen = (index >= number * size).astype(dtype)
        return summarize(
            Batch(batch, unseen * (uniform if share is None else share), index + first)
        )

    if count == 1:
        own = summary(0)
    elif on_host():
        lanes = np.array_split(range(count), min(count, threads or count, backend.workers()))
        parts = backend.in_parallel(lambda lane: functools.reduce(join, map(summary, lane)), lanes)
        own = functools.reduce(join, parts)
    else:
        recomputed = jax.checkpoint(summary, prevent_cse=False)
        numbers = jnp.arange(count, dtype=jnp.int32)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(recomputed, numbers[0]))
        own = lax.scan(lambda so_far, i: (join(so_far, recomputed(i)), None), empty, numbers)[0]
    return sum_across(own, axes) if merge is None else merge_across(own, merge, axes)


def light_batch_rows(rows: Array) -> int:
    """The `limit` for a pass that does little with each number: on a CPU, what stays in cache."""
    if on_host():
        return max(128, _HOST_ELEMENTS // rows.shape[1])
    if len(rows) <= BATCH_ROWS or jax.default_backend() != "cpu":
        return BATCH_ROWS
    return min(BATCH_ROWS, max(128, _CACHED_ELEMENTS // rows.shape[1]))


def shared_batch_rows(total: int) -> int:
    """The `limit` that leaves none of the host's threads idle, even if the rows are one batch."""
    return min(BATCH_ROWS, max(_FEWEST_SHARED, -(-total // backend.workers())))


def any_batch(test: Callable[[Array, Array | None], Array], rows: Array, weights: Any) -> Array:
    """Whether `test(rows, weights)` holds for some batch. It stops at the first that passes."""
    count, size = _even_batches(len(rows), light_batch_rows(rows))
    given = stop_gradient((rows, weights))
    if count == 1:
        return test(*given)

    def look(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return state[0] + 1, test(*_slice(given, state[0] * size, size))

    start = xp.zeros((), np.int32), xp.zeros((), bool)
    return backend.while_loop(lambda state: (state[0] < count) & ~state[1], look, start)[1]


def map_batches(
    transform: Callable[[Array], Array], rows: Array, limit: int | None = None
) -> Array:
    """`transform(rows)` for a function that treats each row alone."""
    count, size = _even_batches(len(rows), limit)
    if count == 1:
        return transform(rows)
    if on_host():
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        return xp.concatenate(backend.in_parallel(transform, parts))
    recomputed = jax.checkpoint(lambda part: transform(part), prevent_cse=False)
    part = jax.eval_shape(recomputed, rows[:size])

    def fill(number: Array, output: Array) -> Array:
        # Both slices clamp their start, so the last batch overlaps the one before it.
        result = recomputed(_slice(rows, number * size, size))
        return lax.dynamic_update_slice_in_dim(output, result, number * size, 0)

    return lax.fori_loop(0, count, fill, jnp.zeros((len(rows), *part.shape[1:]), part.dtype))


def in_few_lengths(rows: Array, dtype: np.dtype) -> Array:
    """On the host, with rows repeated up to one of a few lengths, so that few shapes compile."""
    if not on_host() or not len(rows):
        return rows.astype(dtype)
    step = max(_SHORTEST, 2 ** (len(rows).bit_length() - 3))
    return xp.pad(rows.astype(dtype), ((0, -len(rows) % step), (0, 0)), "edge")


def pairwise(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The matrix of `function`, which reduces a last axis, without an (n, m, d) intermediate."""
    size = max(8, _PAIRWISE_ELEMENTS // b.size)
    return map_batches(lambda part: function(part[:, None], b), a, size)


def _slice(tree: T, start: Any, size: int) -> T:
    if on_host():
        return jax.tree.map(lambda array: array[start : start + size], tree)
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), tree)


def _even_batches(total: int, limit: int | None) -> tuple[int, int]:
    limit = limit or BATCH_ROWS
    count = max(1, -(-total // limit))
    return count, -(-total // count)

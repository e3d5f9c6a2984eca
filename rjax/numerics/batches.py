"""Passes over rows in batches, so that working memory does not grow with their number."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rjax.numerics.collectives import Axes, first_position, merge_across, part_count, sum_across

T = TypeVar("T")

BATCH_ROWS = 4096
_PAIRWISE_ELEMENTS = 2**22
_CACHED_ELEMENTS = 2**17


class Batch(NamedTuple):
    """Rows, their weights and their positions. A row that was already seen has weight 0."""

    rows: Any
    weights: Array
    positions: Array


def fold_batches(
    summarize: Callable[[Batch], T],
    merge: Callable[[T, T], T],
    rows: Any,
    weights: Array | None,
    dtype: DTypeLike,
    axes: Axes = (),
    limit: int | None = None,
) -> T:
    """Merge the summaries of all batches of `rows`, a pytree of aligned arrays.

    `weights` sum to 1, and None is uniform. A summary of zeros must be neutral for `merge`.
    With `axes`, the rows and weights are this device's, and the result covers all devices'.
    """
    return merge_across(_fold_own(summarize, merge, rows, weights, dtype, axes, limit), merge, axes)


def sum_batches(
    summarize: Callable[[Batch], T],
    rows: Any,
    weights: Array | None,
    dtype: DTypeLike,
    axes: Axes = (),
    limit: int | None = None,
) -> T:
    add = functools.partial(jax.tree.map, jnp.add)
    return sum_across(_fold_own(summarize, add, rows, weights, dtype, axes, limit), axes)


def light_batch_rows(rows: Array) -> int:
    """The `limit` for a pass that does little with each number: on a CPU, what stays in cache."""
    if len(rows) <= BATCH_ROWS or jax.default_backend() != "cpu":
        return BATCH_ROWS
    return min(BATCH_ROWS, max(128, _CACHED_ELEMENTS // rows.shape[1]))


def any_batch(test: Callable[[Array, Array | None], Array], rows: Array, weights: Any) -> Array:
    """Whether `test(rows, weights)` holds for some batch. It stops at the first that passes."""
    count, size = _even_batches(len(rows), light_batch_rows(rows))
    given = lax.stop_gradient((rows, weights))
    if count == 1:
        return test(*given)

    def look(state: tuple[Array, Array]) -> tuple[Array, Array]:
        batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, state[0] * size, size), given)
        return state[0] + 1, test(*batch)

    start = jnp.zeros((), jnp.int32), jnp.zeros((), bool)
    return lax.while_loop(lambda state: (state[0] < count) & ~state[1], look, start)[1]


def _fold_own(
    summarize: Callable[[Batch], T],
    merge: Callable[[T, T], T],
    rows: Any,
    weights: Array | None,
    dtype: DTypeLike,
    axes: Axes,
    limit: int | None,
) -> T:
    total = len(jax.tree.leaves(rows)[0])
    count, size = _even_batches(total, limit or BATCH_ROWS)
    first, uniform = first_position(total, axes), 1 / (total * part_count(axes))

    def summary(number: Array | int) -> T:
        start = jnp.minimum(number * size, total - size)
        index = start + jnp.arange(size, dtype=start.dtype)
        share = uniform if weights is None else lax.dynamic_slice_in_dim(weights, start, size)
        batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows)
        unseen = (index >= number * size).astype(dtype)
        return summarize(Batch(batch, unseen * share, index + first if axes else index))

    if count == 1:
        return summary(0)
    recomputed = jax.checkpoint(summary, prevent_cse=False)
    numbers = jnp.arange(count, dtype=jnp.int32)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(recomputed, numbers[0]))
    return lax.scan(lambda so_far, i: (merge(so_far, recomputed(i)), None), empty, numbers)[0]


def map_batches(transform: Callable[[Array], Array], rows: Array, limit: int = BATCH_ROWS) -> Array:
    """`transform(rows)` for a function that treats each row alone."""
    count, size = _even_batches(len(rows), limit)
    if count == 1:
        return transform(rows)
    recomputed = jax.checkpoint(lambda part: transform(part), prevent_cse=False)
    part = jax.eval_shape(recomputed, rows[:size])

    def fill(number: Array, output: Array) -> Array:
        # Both slices clamp their start, so the last batch overlaps the one before it.
        result = recomputed(lax.dynamic_slice_in_dim(rows, number * size, size))
        return lax.dynamic_update_slice_in_dim(output, result, number * size, 0)

    return lax.fori_loop(0, count, fill, jnp.zeros((len(rows), *part.shape[1:]), part.dtype))


def pairwise(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The matrix of a function of two rows, without an (n, m, d) intermediate."""
    against_b = jax.vmap(lambda row: jax.vmap(lambda other: function(row, other))(b))
    return map_batches(against_b, a, max(8, _PAIRWISE_ELEMENTS // b.size))


def _even_batches(total: int, limit: int) -> tuple[int, int]:
    count = max(1, -(-total // limit))
    return count, -(-total // count)

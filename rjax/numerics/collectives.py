"""All that crosses between devices, for code that sees one device's rows.

`axes` name the mesh axes that split the rows. With none, this device has every row.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")
Axes = tuple[str, ...]


def part_count(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def first_position(rows: int, axes: Axes) -> Array | int:
    """Where this device's rows start among all of them."""
    return lax.axis_index(axes) * rows if axes else 0


def sum_across(tree: T, axes: Axes) -> T:
    return lax.psum(tree, axes) if axes else tree


def max_across(tree: T, axes: Axes) -> T:
    """Carries no gradient."""
    tree = lax.stop_gradient(tree)
    return lax.pmax(tree, axes) if axes else tree


def merge_across(summary: T, merge: Callable[[T, T], T], axes: Axes) -> T:
    """Merge every device's summary, in the order of the rows, to the same bits on all of them.

    It goes up a tree, so that a device never holds the summaries of all the others.
    """
    for axis in reversed(axes):
        stride, size = 1, lax.axis_size(axis)
        while stride < size:
            width = next(n for n in range(2, size + 1) if size // stride % n == 0)
            groups = np.arange(size).reshape(-1, width, stride).swapaxes(1, 2).reshape(-1, width)
            leaves, structure = jax.tree.flatten(summary)
            gathered = lax.all_gather(leaves, axis, axis_index_groups=groups.tolist())
            members = [structure.unflatten([leaf[i] for leaf in gathered]) for i in range(width)]
            summary, stride = functools.reduce(merge, members), stride * width
    return summary


def sum_before(value: Array, axes: Axes) -> Array:
    """The sum of a scalar over the devices that hold earlier rows."""
    if not axes:
        return jnp.zeros_like(value)
    earlier = jnp.arange(part_count(axes), dtype=jnp.int32) < lax.axis_index(axes)
    return jnp.where(earlier, lax.all_gather(value, axes), 0).sum(dtype=value.dtype)


def take_rows(data: Array, index: Array, axes: Axes) -> Array:
    """The rows at these positions, whichever devices hold them."""
    if not axes:
        return data[index]
    local = index - first_position(len(data), axes)
    mine = ((local >= 0) & (local < len(data))).reshape(index.shape + (1,) * (data.ndim - 1))
    rows = data[jnp.clip(local, 0, len(data) - 1)]
    return lax.psum(jnp.where(mine, rows, jnp.zeros_like(rows)), axes).astype(data.dtype)


def heaviest(weights: Array, axes: Axes) -> Array:
    """The position of the first row of the greatest weight."""
    index = jnp.argmax(weights)
    if not axes:
        return index
    position = index.astype(jnp.int32) + first_position(len(weights), axes)
    tops, positions = lax.all_gather((lax.stop_gradient(weights[index]), position), axes)
    return positions[jnp.argmax(tops)]

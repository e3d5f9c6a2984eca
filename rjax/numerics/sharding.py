"""Rows that are split over a mesh: how they lie, and all that crosses between the devices.

`axes` name the mesh axes that split the rows. With none, this device has every row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from rjax.numerics.backend import is_traced, xp
from rjax.numerics.derivatives import stop_gradient

T = TypeVar("T")
Axes = tuple[str, ...]


class RowSplit(NamedTuple):
    """A mesh, and those of its axes that split the rows. With none, each device has every row."""

    mesh: Mesh | AbstractMesh
    axes: Axes

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def whole(self) -> "RowSplit":
        return self._replace(axes=())


def find_split(rows: Any) -> RowSplit | None:
    """How a pytree of aligned arrays is split: as the first of them that is. None off a mesh."""
    splits = [split for array in jax.tree.leaves(rows) if (split := _split_of(array))]
    return next((split for split in splits if split.axes), splits[0] if splits else None)


def on_shards(
    function: Callable[..., T],
    split: RowSplit | None,
    rows: Any,
    *shared: Any,
    gives_rows: bool = False,
) -> T:
    """`function(axes, rows, *shared)` on each device's part of `rows`. Call it under `jit`.

    Its result must be the same on every device, or with `gives_rows` be aligned with the rows.
    """
    if split is None:
        return function((), rows, *shared)
    rows = placed(rows, split)
    if not split.axes:
        with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
            return function((), rows, *shared)
    spec = PartitionSpec(split.axes)
    # Checking what varies would sum the gradient of `shared` over devices once for every batch.
    return jax.shard_map(
        lambda rows, shared: function(split.axes, rows, *shared),
        mesh=split.mesh,
        in_specs=(spec, PartitionSpec()),
        out_specs=spec if gives_rows else PartitionSpec(),
        axis_names=set(split.axes),
        check_vma=False,
    )(rows, shared)


def placed(rows: T, split: RowSplit) -> T:
    """Arrays with their first axis split this way, and the others whole. Call it under `jit`."""
    mesh = split.mesh.abstract_mesh

    def sharding(axes: Axes) -> NamedSharding:
        first = tuple(axis for axis in split.axes if axis in axes)
        return NamedSharding(split.mesh, PartitionSpec(first or None))

    if mesh.explicit_axes:
        rows = jax.sharding.reshard(rows, sharding(mesh.explicit_axes))
    if mesh.auto_axes:
        rows = lax.with_sharding_constraint(rows, sharding(mesh.auto_axes))
    return rows


def gathered(rows: T) -> T:
    """A pytree of aligned arrays, whole on every device of their mesh, and so in every process."""
    split = find_split(rows)
    return rows if split is None else _gather(rows, split.whole())


_gather = jax.jit(placed, static_argnums=1)


def part_count(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def first_position(rows: int, axes: Axes) -> Array | int:
    """Where this device's rows start among all of them."""
    return lax.axis_index(axes) * rows if axes else 0


def sum_across(tree: T, axes: Axes) -> T:
    return lax.psum(tree, axes) if axes else tree


def max_across(tree: T, axes: Axes) -> T:
    """Carries no gradient."""
    tree = stop_gradient(tree)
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
        return xp.zeros_like(value)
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
    index = xp.argmax(weights)
    if not axes:
        return index
    position = index.astype(jnp.int32) + first_position(len(weights), axes)
    tops, positions = lax.all_gather((lax.stop_gradient(weights[index]), position), axes)
    return positions[jnp.argmax(tops)]


def _split_of(array: Any) -> RowSplit | None:
    if not isinstance(array, Array) or not array.ndim:
        return None
    typed = jax.typeof(array).sharding
    mesh = typed.mesh
    # An explicit axis is part of an array's type even if it has one device.
    if not mesh.explicit_axes and math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 1:
        return None
    # Under `grad` alone, this is the array itself, which knows its automatic axes too.
    value = lax.stop_gradient(array) if is_traced(array) else array
    if not is_traced(value) and isinstance(value.sharding, NamedSharding):
        return RowSplit(value.sharding.mesh, _row_axes(value.sharding))
    return RowSplit(mesh, _row_axes(typed) or _automatic_axes(mesh, len(array)))


def _row_axes(sharding: NamedSharding) -> Axes:
    first = sharding.spec[0] if len(sharding.spec) else None
    axes = first if isinstance(first, tuple) else () if first is None else (first,)
    return tuple(axis for axis in axes if sharding.mesh.shape[axis] > 1)


def _automatic_axes(mesh: AbstractMesh, rows: int) -> Axes:
    """A tracer does not tell which of these split it, so take all that can, in the mesh's order."""
    axes = []
    for axis in mesh.auto_axes:
        if mesh.shape[axis] > 1 and rows % mesh.shape[axis] == 0:
            axes.append(axis)
            rows //= mesh.shape[axis]
    return tuple(axes)

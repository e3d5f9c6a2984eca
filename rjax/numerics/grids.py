"""Loops over a grid of cases, whose compiled program does not grow with the grid."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from rjax.numerics.backend import in_parallel, on_host
from rjax.numerics.sharding import Axes

T = TypeVar("T")


def at(tree: T, *index: Any) -> T:
    """One member of a batch. An axis of length 1 needs no lookup, and is not batched by `vmap`."""

    def pick(leaf: Array) -> Array:
        return leaf[tuple(0 if n == 1 else i for i, n in zip(index, leaf.shape, strict=False))]

    return jax.tree.map(pick, tree)


def map_grid(
    function: Callable[..., T], shape: tuple[int, ...], chunk: int, *, recompute: bool = True
) -> T:
    """`function(*index)` over a grid, with at most `chunk` calls at once: in a `vmap`, or threads.

    With `recompute`, a gradient holds the intermediates of one chunk at a time.
    """
    if on_host():
        found = in_parallel(lambda index: function(*index), list(np.ndindex(shape)), chunk)
        return jax.tree.map(lambda *each: np.reshape(each, shape + np.shape(each[0])), *found)
    places = np.indices(shape, np.int32).reshape(len(shape), -1)
    count = places.shape[1]
    turns = -(-count // chunk)
    size = -(-count // turns)
    # The last chunk is filled with repeats, so that one program serves them all.
    places = places[:, np.minimum(np.arange(turns * size), count - 1)].reshape(-1, turns, size)

    def turn(index: Any) -> T:
        if size > 1:
            return jax.vmap(function)(*index)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*index[:, 0]))

    if turns == 1:
        flat = turn(places[:, 0])
    else:
        step = jax.checkpoint(turn, prevent_cse=False) if recompute else turn
        found = lax.map(step, places.swapaxes(0, 1))
        flat = jax.tree.map(lambda leaf: leaf.reshape(turns * size, *leaf.shape[2:]), found)
    return jax.tree.map(lambda leaf: leaf[:count].reshape(*shape, *leaf.shape[1:]), flat)


def in_threads(chunk: int) -> int:
    """The `chunk` for work that gains from the host's threads, but not from a batch under XLA."""
    return chunk if on_host() else 1


def one_of(trees: Sequence[T], index: Any, *, stack: bool = True) -> T:
    """`trees[index]`. Unless they may `stack`, XLA copies only the one that is chosen."""
    if on_host() or len(trees) == 1:
        return trees[int(index) if len(trees) > 1 else 0]
    if stack:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[index], *trees)
    return lax.switch(index, [lambda tree=tree: tree for tree in trees])


def spread(
    solve: Callable[..., list], grid: tuple, shared: Any, mesh: Mesh | None, taken: Axes
) -> list:
    """`solve(grid, shared)`, with a smaller grid on each device along the axes not yet `taken`.

    `grid` is (layers, scales, ridges): a list of arrays, and two pytrees with a first axis. For
    each array of `layers`, `solve` gives a pytree that starts with the three axes.
    """
    axes = () if mesh is None else tuple(axis for axis in mesh.axis_names if axis not in taken)
    if mesh is None or math.prod(mesh.shape[axis] for axis in axes) == 1:
        return solve(grid, shared)
    return jax.shard_map(
        lambda grid, shared: _solve_share(solve, grid, shared, axes),
        mesh=jax.sharding.get_abstract_mesh() if taken else mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        axis_names=set(axes),
        check_vma=False,
    )(grid, shared)


def factors(devices: int, layers: list[int], scales: int, ridges: int) -> tuple[int, int, int]:
    """Into how many parts to cut layers, scales and ridges, so that the largest share is least.

    Of equal choices it cuts layers, then scales: ridges share the most work.
    """
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    choices = [
        (a, b, devices // a // b) for a in divisors for b in divisors if devices % (a * b) == 0
    ]

    def cost(cut: tuple[int, int, int]) -> tuple[int, ...]:
        maps = sum(math.ceil(count / cut[0]) for count in layers) * math.ceil(scales / cut[1])
        return maps * math.ceil(ridges / cut[2]), maps, -cut[0]

    return min(choices, key=cost)


def _solve_share(solve: Callable[..., list], grid: tuple, shared: Any, axes: Axes) -> list:
    counts = [len(chosen) for chosen in grid[0]]
    sizes = [len(jax.tree.leaves(values)[0]) for values in grid[1:]]
    cuts = factors(lax.axis_size(axes), counts, *sizes)
    place = jnp.unravel_index(lax.axis_index(axes), cuts)

    def mine(axis: int, values: Any) -> Any:
        def share(array: Array) -> Array:
            each = math.ceil(len(array) / cuts[axis])
            index = place[axis] * each + jnp.arange(each, dtype=place[axis].dtype)
            return array[jnp.minimum(index, len(array) - 1)]

        return jax.tree.map(share, values)

    def joined(tree: Any, count: int) -> Any:
        def join(leaf: Array) -> Array:
            parts = lax.all_gather(leaf, axes).reshape(*cuts, *leaf.shape)
            for axis in (2, 1, 0):
                parts = jnp.concatenate(jnp.unstack(parts, axis=axis), 2 * axis)
            return parts[:count, : sizes[0], : sizes[1]]

        return jax.tree.map(join, tree)

    found = solve(tuple(mine(axis, values) for axis, values in enumerate(grid)), shared)
    return list(map(joined, found, counts))

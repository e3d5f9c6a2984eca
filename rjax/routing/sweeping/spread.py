"""Dividing a grid among devices, each of which sweeps a smaller one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from rjax.numerics.collectives import Axes
from rjax.routing.problem import Problem
from rjax.routing.sweeping.grid import Grid, Solved

Solver = Callable[[Problem, Grid], Solved]


def spread(solve: Solver, problem: Problem, grid: Grid, mesh: Mesh | None) -> Solved:
    """`solve(problem, grid)`, over those axes of the mesh that do not split the rows."""
    axes = () if mesh is None else tuple(a for a in mesh.axis_names if a not in problem.axes)
    if mesh is None or math.prod(mesh.shape[axis] for axis in axes) == 1:
        return solve(problem, grid)
    return jax.shard_map(
        lambda problem, grid: _solve_part(solve, problem, grid, axes),
        mesh=jax.sharding.get_abstract_mesh() if problem.axes else mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        axis_names=set(axes),
        check_vma=False,
    )(problem, grid)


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


def _solve_part(solve: Solver, problem: Problem, grid: Grid, axes: Axes) -> Solved:
    counts = [len(chosen) for chosen in grid.layers]
    sizes = len(grid.scales), len(grid.ridges.absolute)
    cuts = factors(lax.axis_size(axes), counts, *sizes)
    place = jnp.unravel_index(lax.axis_index(axes), cuts)

    def mine(axis: int, values: Any) -> Any:
        def share(array: Array) -> Array:
            each = math.ceil(len(array) / cuts[axis])
            index = place[axis] * each + jnp.arange(each, dtype=place[axis].dtype)
            return array[jnp.minimum(index, len(array) - 1)]

        return jax.tree.map(share, values)

    def joined(tree: Any, shape: tuple[int, ...]) -> Any:
        def join(leaf: Array) -> Array:
            parts = lax.all_gather(leaf, axes).reshape(*cuts, *leaf.shape)
            parts = parts if len(shape) == 3 else parts[:, :, 0]
            for axis in reversed(range(len(shape))):
                parts = jnp.concatenate(jnp.unstack(parts, axis=axis), 2 * axis)
            return parts[tuple(map(slice, shape))]

        return jax.tree.map(join, tree)

    found = solve(problem, Grid(*(mine(axis, values) for axis, values in enumerate(grid))))
    return Solved(
        found.outer,
        [joined(sides, (n, sizes[0])) for sides, n in zip(found.hidden, counts, strict=True)],
        [joined(cells, (n, *sizes)) for cells, n in zip(found.cells, counts, strict=True)],
    )

"""Data parallelism: every device has the whole model, and a part of each batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rjax.numerics.sharding import gathered


def checked_mesh(mesh: Any, *, on_disk: bool) -> Mesh | None:
    """Check the mesh, and return it with automatic axes so that a model needs no annotations."""
    if not isinstance(mesh, Mesh | None):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, as jax.make_mesh gives, not {mesh!r}")
    processes = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
    if on_disk and processes < jax.process_count():
        raise ValueError(
            f"all {jax.process_count()} processes write a checkpoint together, so directory needs "
            "a mesh with devices of each"
        )
    if mesh is None:
        return None
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def split_batches(sample: Callable[[Array], Any], mesh: Mesh) -> Callable[[Array], Any]:
    """Wrap `sample` so that the first axis of each array is split over all devices."""
    by_rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def has_rows(leaf: Any) -> bool:
        return isinstance(leaf, Array | np.ndarray) and leaf.ndim > 0

    def split(key: Array) -> Any:
        batch = sample(key)
        if not any(map(has_rows, jax.tree.leaves(batch))):
            raise ValueError("mesh splits the arrays that sample gives, but it gives none")
        return jax.tree.map(
            lambda leaf: lax.with_sharding_constraint(leaf, by_rows) if has_rows(leaf) else leaf,
            batch,
        )

    return split


def replicated(program: Callable[..., Any], mesh: Mesh, **options: Any) -> Callable[..., Any]:
    """Compile `program` with arguments and results that every device holds whole."""
    whole = NamedSharding(mesh, PartitionSpec())
    compiled = jax.jit(program, in_shardings=whole, out_shardings=whole, **options)

    @functools.wraps(program)
    def call(*arguments: Any) -> Any:
        with jax.set_mesh(mesh):
            return compiled(*arguments)

    return call


def require_same_step(step: int, mesh: Mesh, directory: Any) -> None:
    """Raise unless all processes resume from the same step, since they would diverge or hang."""
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    own = jax.make_array_from_callback(
        (mesh.size,), by_device, lambda _: np.array([step], np.int32)
    )
    with jax.set_mesh(mesh):
        steps = np.unique(np.asarray(gathered(own))).tolist()
    if len(steps) > 1:
        raise ValueError(
            f"the processes find {directory} at different steps, {steps}; they must share it"
        )

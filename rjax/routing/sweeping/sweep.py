"""`sweep`."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from rjax.numerics.checks import require_count
from rjax.numerics.control import is_traced
from rjax.numerics.memory import device_bytes, too_large
from rjax.routing.diagnostics import ConvergenceWarning
from rjax.routing.methods import Method
from rjax.routing.problem import KernelOption, seed_from
from rjax.routing.results import Routing
from rjax.routing.route import DEFAULT_KERNEL, checked_ranks
from rjax.routing.sweeping.grid import Solved
from rjax.routing.sweeping.pieces import Work, routing_at, solve_piece
from rjax.routing.sweeping.posing import Piece, Posed, held_bytes, pieces, pose_sweep
from rjax.routing.sweeping.result import Sweep, assemble
from rjax.solvers.ridge import Ridge


def sweep(
    x: ArrayLike,
    hs: Sequence[ArrayLike] | ArrayLike,
    y: ArrayLike,
    *,
    scales: Sequence[ArrayLike] | ArrayLike = (1.0,),
    ridges: Sequence[Ridge | None] | Ridge = (None,),
    chunk: int | None = None,
    mesh: Mesh | None = None,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Sweep:
    """`route` for every layer, scale and ridge, with what they share computed once.

    Args:
        hs: A list of layers, whose widths may differ, or one (layers, N, d) array.
        scales: Each multiplies the bandwidth on H.
        ridges: Each is a `ridge` of `route`, for all three views.
        chunk: The most cells in one `vmap`. None is what fits an accelerator, and 1 on a CPU.
        mesh: Devices to divide the cells among: those along its axes that do not split the rows.

    The other options are those of `route`.

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> s = rjax.sweep(x, [x, x + noise], x[:, 0], ridges=[0.01, 1], k=1, kernel=rjax.Linear())
        >>> print(np.asarray(s.sigma[:, 0, :, 0]).round(1))  # layers by ridges
        [[1.  0.5]
         [0.7 0.4]]
    """
    if not (isinstance(hs, Sequence) or np.ndim(hs) == 3) or not len(hs):  # pyright: ignore[reportArgumentType]
        raise ValueError("hs must be a list of layers, or one (layers, N, d) array")
    layers = {f"hs[{place}]": layer for place, layer in enumerate(hs)}  # pyright: ignore[reportArgumentType]
    options = {"weights": weights, "covariates": covariates, "seed": seed_from(key)}
    posed = pose_sweep(x, layers, y, scales, ridges, kernel=kernel, method=method, **options)
    result = solve_sweep(posed, k, chunk=chunk, mesh=mesh).result
    if not is_traced(result) and (failed := np.count_nonzero(~np.asarray(result.converged))):
        message = f"{failed} of {result.converged.size} cells did not converge"
        warnings.warn(f"{message}: {result.problems()[0]}", ConvergenceWarning, stacklevel=2)
    return result


class Swept(NamedTuple):
    result: Sweep
    posed: Posed
    solved: list[tuple[Piece, Solved]]

    def routing(self, layer: int, scale: int, ridge: int) -> Routing:
        """One cell with its modes, if they were kept."""
        piece, found = next(
            (piece, found)
            for piece, found in self.solved
            if ridge in piece.ridges and any(layer in group for group in piece.groups)
        )
        return routing_at(self.posed, piece, found, layer, scale, ridge)


def solve_sweep(
    posed: Posed,
    k: int | tuple[int, int],
    *,
    chunk: int | None = None,
    mesh: Mesh | None = None,
    keep_modes: bool = False,
) -> Swept:
    ranks = checked_ranks(k)
    if not isinstance(mesh, Mesh | None):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    memory = device_bytes(devices)
    solved = []
    for piece in pieces(posed, memory // 2):
        fitting = _cells_that_fit(posed, piece, memory)
        # A CPU gains nothing from a batch, and loses its caches to it.
        size = 1 if devices[0].platform == "cpu" else max(1, fitting // 4)
        size = size if chunk is None else require_count("chunk", chunk)
        cells = sum(map(len, piece.groups)) * len(posed.scales) * len(piece.ridges)
        work = Work(ranks, min(size, cells), mesh, keep_modes)
        solved.append((piece, solve_piece(posed, piece, work)))

    ridges = range(len(posed.ridges))
    plans = [[posed.plan(layer, ridge) for ridge in ridges] for layer in range(len(posed.layers))]
    result = assemble(
        [cell.summary for _, found in solved for cell in found.cells],
        [(group, piece.ridges) for piece, _ in solved for group in piece.groups],
        jnp.asarray(posed.scales, posed.problem.dtype),
        tuple(tuple(plan.method for plan in row) for row in plans),
        tuple(tuple(tuple(view.form for view in plan.views) for plan in row) for row in plans),
    )
    return Swept(result, posed, solved)


def _cells_that_fit(posed: Posed, piece: Piece, memory: int) -> int:
    """Refuses a concrete piece in which not even one does."""
    plans = [posed.plan(group[0], piece.ridges[0]) for group in piece.groups]
    plan = max(plans, key=lambda plan: plan.working_bytes(posed.problem.dtype))
    each = plan.working_bytes(posed.problem.dtype)
    held = sum(held_bytes(posed, piece))
    if max(each, held) > memory and not is_traced((posed.problem, posed.layers)):
        job = f"a sweep by {plan.method} on {plan.rows:,} rows"
        remedy = "use fewer scales, or method=Nystrom(m) with a smaller m"
        raise too_large(job, max(each, held), memory, remedy)
    return (memory - held) // each

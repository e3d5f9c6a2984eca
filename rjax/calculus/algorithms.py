"""The distance between two algorithms, each given as a sequence of hidden states."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.systems import as_system, pool_outputs, read_systems
from rjax.inputs.arguments import as_layers
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.routing.whitened import whiten_as

Algorithm = tuple[Sequence[ArrayLike] | Mapping[str, ArrayLike], ArrayLike]


@pytree
class AlgorithmComparison:
    """An in-order pairing of two algorithms' steps, in which either may wait for the other.

    Both start from X, so a step may also be paired with the other's X, and then has no mark here.

    Attributes:
        costs: [s, t] is the distance between step s of the first and step t of the second.
        distance: The largest cost in the pairing that makes it least. This Fréchet distance obeys
            the triangle inequality among systems with the same outputs.
        relative_distance: `distance` over the norm of the largest step.
        path: Marks the pairing with the least total cost, as in dynamic time warping.
        mean_cost: The mean cost along it. One odd step moves it less, but it is no metric.
    """

    costs: Float[Array, "first second"]
    distance: Float[Array, ""]
    relative_distance: Float[Array, ""]
    path: Bool[Array, "first second"]
    mean_cost: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = showing("distance", "relative_distance", "mean_cost", "converged")


def compare_algorithms(
    x: ArrayLike,
    first: Algorithm,
    second: Algorithm,
    *,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> AlgorithmComparison:
    """Measure the distance between two algorithms, from their sequences of hidden states.

    A step is described by its operators uσ²uᵀ, uσRτvᵀ and vτ²vᵀ, over all modes. Two steps have
    equal operators exactly when a rotation of H turns the modes of one into those of the other, so
    the order, signs and ties of modes do not matter. The cost of pairing two steps is the
    Frobenius distance between their operators. X comes before the first step of both.

    This compares what the states hold. Where the rest of a network can be run from each of them,
    `causal.interchange` tests whether it uses them as an algorithm does.

    Args:
        x: The inputs that both algorithms were run on.
        first, second: Each a pair (hs, y). `hs` is a list or mapping of the hidden states in
            order, which may differ in number and width. The two y must have the same columns.
        kernel, ridge, method, mask, weights, key: As for `route`. Those for H serve every step.

    Returns:
        An `AlgorithmComparison`: the `costs` of all pairs of steps, the Fréchet `distance`, and
        the cheapest `path`.

    Example:
        The second algorithm takes the same steps, but repeats the first one.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> half = x * [1, 0]
        >>> fast, slow = ([half, x], x), ([half, half, x], x)
        >>> c = rjax.calculus.compare_algorithms(x, fast, slow, kernel=rjax.Linear())
        >>> print(f"{c.distance:.2f}", c.path.tolist())
        0.00 [[True, True, False], [False, False, True]]
    """
    systems = {"first": first, "second": second}
    steps, outputs = [], {}
    for name, system in systems.items():
        hs, outputs[f"y of {name}"] = as_system(name, system, "(hs, y)")
        steps.append(as_layers(f"h of {name}", hs))
    options = checked_options(kernel, ridge, method, key)
    rows = read_systems(
        options, {"x": x, **steps[0], **steps[1], **outputs}, mask=mask, weights=weights
    )
    pooled = pool_outputs(options, rows)
    inputs = whiten_as(rows, options, "x")
    z, flags = inputs.z, [inputs.diagnostics.resolved, pooled.diagnostics.resolved]

    def signature(name: str | None, outputs: Array) -> Array:
        view = inputs if name is None else whiten_as(rows, options, "h", name)
        flags.append(view.diagnostics.resolved)
        return _signature(z, view.z, outputs)

    held = [signature(name, pooled.features[1]) for name in (None, *steps[1])]
    found = [_costs(signature(name, pooled.features[0]), held) for name in (None, *steps[0])]
    costs, sizes = (jnp.stack(part) for part in zip(*found, strict=True))
    return _warp(costs, sizes.max(), jnp.stack(flags).all())


@jax.jit
def _signature(x: Array, h: Array, y: Array) -> Array:
    written = jnp.hstack([matmul(h.T, x), matmul(h.T, y)])
    return matmul(written.T, written)


@jax.jit
def _costs(step: Array, others: list[Array]) -> tuple[Array, Array]:
    sizes = jnp.stack([linalg.safe_norm(each) for each in (step, *others)])
    return jnp.stack([linalg.safe_norm(step - other) for other in others]), sizes.max()


@jax.jit
def _warp(costs: Array, size: Array, resolved: Array) -> AlgorithmComparison:
    """The first row and column of `costs` are those of X."""
    distance = _least_so_far(costs, jnp.maximum)[-1, -1]
    # Where a step is as near as X but for rounding, the step is the partner.
    with_x = np.pad(np.zeros(np.subtract(costs.shape, 1), costs.dtype), (1, 0), constant_values=1)
    totals = _least_so_far(lax.stop_gradient(costs + 1e-3 * size * with_x), jnp.add)
    moves = jnp.array([[1, 1], [1, 0], [0, 1]])

    def step_back(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        place, path = state
        before = place - moves
        place = jnp.maximum(before[jnp.argmin(totals[before[:, 0], before[:, 1]])], 1)
        return place, path.at[place[0] - 1, place[1] - 1].set(True)

    last = jnp.array(costs.shape), jnp.zeros(costs.shape, bool).at[-1, -1].set(True)
    path = lax.fori_loop(0, sum(costs.shape) - 2, step_back, last)[1]
    path, finite = path.at[0, 0].set(False), jnp.isfinite(costs).all()
    distance = jnp.where(finite, distance, np.nan)
    return AlgorithmComparison(
        costs=costs[1:, 1:],
        distance=distance,
        relative_distance=distance * linalg.safe_reciprocal(size),
        path=path[1:, 1:],
        mean_cost=jnp.sum(costs * path) / path.sum(dtype=costs.dtype),
        converged=resolved & finite,
    )


def _least_so_far(costs: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Return a table whose [s, t] is the least cost of pairing the first s and first t steps."""
    wall = jnp.full(1, np.inf, costs.dtype)

    def fill_row(above: Array, row: Array) -> tuple[Array, Array]:
        def fill(left: Array, cell: tuple[Array, Array]) -> tuple[Array, Array]:
            value = combine(cell[0], jnp.minimum(left, cell[1]))
            return value, value

        values = lax.scan(fill, wall[0], (row, jnp.minimum(above[:-1], above[1:])))[1]
        return jnp.append(wall, values), jnp.append(wall, values)

    top = jnp.full(costs.shape[1] + 1, np.inf, costs.dtype).at[0].set(0)
    return jnp.vstack([top, lax.scan(fill_row, top, costs)[1]])

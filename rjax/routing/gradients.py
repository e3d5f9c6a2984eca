"""Rows g with E[g gᵀ] = E[Jᵀ M J], from backward passes through the function from H to Y."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import Valid, require
from rjax.inputs.batches import side_by_side
from rjax.inputs.rows import Rows, checked_rows
from rjax.inputs.views import NUMBERS, SHIFTABLE, Expected
from rjax.kernels.dot import Linear
from rjax.kernels.gradients import Gradients
from rjax.numerics import factorize
from rjax.numerics.backend import compiled, is_traced, xp
from rjax.routing import definition
from rjax.routing.metric import Metric, require_width, whole_rounds
from rjax.routing.options import Options, Plan, ViewPlan
from rjax.routing.statistics import statistics
from rjax.sites.downstream import Downstream, Linearized
from rjax.sites.outputs import output_axes

OUTPUT = "the output of downstream"
# By default there are as many cotangents as make the gradients exact, within these two limits.
_MOST_COTANGENTS, _MOST_NUMBERS = 32, 2**22


class _Taken(NamedTuple):
    """Gradients (*rows of h, r · d), with the factor on their noise: 0 if they are exact."""

    gradients: Array
    noise: Any
    valid: Valid


def with_gradients(rows: Rows, gradients: Any, name: str = "gradients") -> Rows:
    """Checked rows, with gradients that lie `side_by_side` as their view "y"."""
    new = _beside(rows, name, gradients, NUMBERS)
    return rows.with_view("y", new.views[name]).but(valid=rows.valid & new.valid)


def with_decoder(rows: Rows, h: Any, given: Any, options: Options) -> tuple[Rows, Any]:
    """`with_gradients` for an array or a `Linearized`, and the factor on their noise."""
    if not isinstance(given, Linearized):
        return with_gradients(rows, side_by_side("gradients", given, np.shape(h))), 1
    taken = _backward(rows, given, options)
    rows = rows.but(valid=rows.valid & taken.valid)
    return with_gradients(rows, taken.gradients, f"{OUTPUT}, or its gradient,"), taken.noise


def _backward(rows: Rows, forward: Linearized, options: Options) -> _Taken:
    """A backward pass for each cotangent. `options` hold the metric."""
    request, layout = options.kernels["y"], rows.layout
    assert isinstance(request, Gradients)
    assert layout is not None
    (downstream, states, y, pull), logits = forward, request.metric == "logits"
    found_axes = output_axes(y, layout.shape[0], [layout.shape[1:]], logits=logits)
    axes, width = 1 + len(found_axes.positions), found_axes.width
    require_width(request, width)
    root, valid = _metric_root(rows, y, axes, request, options)

    most = min(width, _MOST_COTANGENTS, _MOST_NUMBERS // states.size or 1)
    count = whole_rounds(request.cotangents or most, width)
    real = None if layout.mask is None else _real_outputs(layout.mask, layout.shape, axes)
    numbers = np.arange(math.prod(layout.shape[:axes]), dtype=np.uint32).reshape(
        layout.shape[:axes]
    )

    def pulled_back(kept: Any, count: int) -> list[Array]:
        return Metric(root, logits).pulled_back(pull, y, numbers, kept, options.seed, count)

    found = pulled_back(real, count)
    gradients = _joined(found, layout.shape)
    if not is_traced(gradients) and not gradients.any():
        _require_flat(downstream, states, y)

    # One cotangent serves all the positions of a sequence that has one output.
    noise = math.sqrt(layout.size / math.prod(layout.shape[:axes]))
    if count >= width:
        noise = _mixes_rows(pulled_back, layout.shape[:axes], real) * noise
    return _Taken(gradients, noise, valid)


def _require_flat(downstream: Downstream, states: Array, y: Array) -> None:
    """Gradients of 0 must mean that H does not matter, and not that Y moves in steps."""
    moved = downstream(jnp.roll(states, 1, 0))
    require(
        jnp.array_equal(moved, y, equal_nan=True),
        "downstream changes with h, but its gradient is 0 in every row, so it is not "
        "differentiable; give what comes before its rounding, or swap with causal.effects",
    )


def _mixes_rows(pulled_back: Callable[..., list[Array]], shape: tuple[int, ...], real: Any) -> Any:
    """Whether some outputs reach other rows than their own, as under attention."""
    half = np.random.default_rng(0).permutation(math.prod(shape)).reshape(shape) % 2 == 0
    return _any_beside(pulled_back(half if real is None else real & half, 1)[0], half)


@compiled()
def _any_beside(gradients: Array, half: Array) -> Array:
    reached = (xp.abs(gradients) > 0).any(tuple(range(half.ndim, gradients.ndim)))
    return (reached & ~half).any().astype(np.float32)


@compiled(1, 2)
def _real_outputs(mask: Array, shape: tuple[int, ...], axes: int) -> Array:
    return mask.reshape(shape).any(tuple(range(axes, len(shape))))


@compiled(1)
def _joined(found: list[Array], shape: tuple[int, ...]) -> Array:
    return xp.concatenate([each.reshape(*shape, -1) for each in found], -1)


def _beside(rows: Rows, name: str, data: Any, expected: Expected) -> Rows:
    return checked_rows(
        {name: data},
        {name: expected},
        mask=rows.layout,
        dtype=rows.dtype,
        to_fit=expected.shiftable,
    )


def _metric_root(
    rows: Rows, y: Array, axes: int, request: Gradients, options: Options
) -> tuple[Array | None, Valid]:
    """W with W Wᵀ = M, unless that is the identity or differs by row; and whether Y is finite."""
    if request.metric == "logits":
        return None, True
    shape = rows.layout.shape  # pyright: ignore[reportOptionalMemberAccess]
    flat = xp.asarray(y).reshape(*shape[:axes], *[1] * (len(shape) - axes), -1)
    outputs = _beside(rows, OUTPUT, xp.broadcast_to(flat, (*shape, flat.shape[-1])), SHIFTABLE)
    if request.metric == "covariance":
        own = rows.only().with_view("h", outputs.views[OUTPUT])
        return _whitener(own, options.using("h", Linear(), options.ridges["y"])), outputs.valid
    return None if request.matrix is None else _cholesky(request.matrix, rows.dtype), outputs.valid


@compiled()
def _whitener(rows: Rows, options: Options) -> Array:
    width = rows.views["h"].shape[1]
    plan = Plan(len(rows), {"h": ViewPlan("features", width, width)})

    def fit(rows: Rows, options: Options) -> Array:
        found = statistics(rows, options, plan)
        return definition.whiten_all(found, options, rows.counted(), rows.dtype)["h"].form.whitener  # pyright: ignore[reportAttributeAccessIssue]

    return definition.run(fit, rows, plan, options)


_cholesky = compiled(1)(lambda matrix, dtype: factorize.cholesky(matrix.astype(dtype)))

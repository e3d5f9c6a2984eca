"""A sweep's arguments, checked, and cut into pieces that are each one compiled call."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.bandwidths import has_bandwidth
from rjax.kernels.base import BaseKernel
from rjax.numerics import checks
from rjax.numerics.arguments import as_numbers, compute_dtype
from rjax.numerics.checks import Valid
from rjax.numerics.control import is_traced
from rjax.numerics.shards import find_split
from rjax.routing.methods import Method
from rjax.routing.plan import Plan, ViewShape, make_plan
from rjax.routing.problem import (
    STREAMS,
    KernelOption,
    NoRidge,
    Problem,
    View,
    ViewOptions,
    aligned_views,
    checked_kernel,
    checked_ridge,
    checked_view,
    one_each,
    pose,
)
from rjax.solvers.ridge import Relative


class Posed(NamedTuple):
    """`problem` has x and y. `plans` go by layer, and then by whether the ridge is a literal 0.

    `valid` has the flags of the layers, of the scales and of the ridges.
    """

    problem: Problem
    layers: list[View]
    scales: list[Any]
    ridges: list[Any]
    valid: tuple[list[Valid], list[Valid], list[Valid]]
    plans: list[dict[bool, Plan]]
    method: Method | None

    def plan(self, layer: int, ridge: int) -> Plan:
        return self.plans[layer][isinstance(self.ridges[ridge], NoRidge)]


class Piece(NamedTuple):
    """Positions of layers, in groups of one shape, and of ridges, that share the sides X and Y."""

    groups: list[list[int]]
    ridges: list[int]


def pose_sweep(
    x: ArrayLike,
    layers: Mapping[str, ArrayLike],
    y: ArrayLike,
    scales: Any,
    ridges: Any,
    *,
    kernel: KernelOption,
    method: Method | None,
    **options: Any,
) -> Posed:
    """Errors call the layers by their keys. `options` are those of `pose`."""
    arrays = aligned_views({"x": x, "y": y, **layers})
    kernels = one_each("kernel", kernel, dict.fromkeys("xhy"))
    checked_kernel(kernels["h"])
    weights = None if options["weights"] is None else as_numbers("weights", options["weights"])
    dtype = compute_dtype(*arrays.values(), weights)
    outer = {name: arrays.pop(name) for name in "xy"}
    problem = pose(outer, kernel=[kernels["x"], kernels["y"]], dtype=dtype, **options)

    def shapes(name: str, unregularized: bool) -> list[ViewShape]:
        views = ("x", outer["x"], "x"), (name, arrays[name], "h"), ("y", outer["y"], "y")
        return [ViewShape(n, kernels[role], a.shape[1], unregularized) for n, a, role in views]

    scales, scales_valid = _checked_scales(scales, kernels["h"])
    finite = all(s.kernel.feature_count(s.width) for s in shapes(next(iter(arrays)), False))
    ridges, ridges_valid = _checked_ridges(ridges, finite)
    kinds = {isinstance(ridge, NoRidge) for ridge in ridges}
    views, valid, plans = [], [], []
    for name, array in arrays.items():
        plans.append({zero: make_plan(len(array), shapes(name, zero), method) for zero in kinds})
        rows, origin, view_valid = checked_view(name, array, kernels["h"], dtype)
        plan = next(iter(plans[-1].values())).views[1]
        views.append(View(rows, origin, ViewOptions(kernels["h"], None), STREAMS["h"], "h", plan))
        valid.append(view_valid)
    split = find_split([view.rows for view in (*views, *problem.views)])
    problem = dataclasses.replace(problem, split=split if split and split.axes else problem.split)
    return Posed(problem, views, scales, ridges, (valid, scales_valid, ridges_valid), plans, method)


def pieces(posed: Posed, memory: int) -> Iterator[Piece]:
    """As few as keep what is held between cells under `memory` bytes."""
    for zero in posed.plans[0]:
        ridges = [i for i, ridge in enumerate(posed.ridges) if isinstance(ridge, NoRidge) == zero]
        families: dict[Any, dict[Any, list[int]]] = {}
        for place, (view, plans) in enumerate(zip(posed.layers, posed.plans, strict=True)):
            x, h, y = plans[zero].views
            key = view.rows.shape, view.rows.dtype, h
            families.setdefault((x, y), {}).setdefault(key, []).append(place)
        for family in families.values():
            yield from _cut(posed, Piece(list(family.values()), ridges), memory)


def held_bytes(posed: Posed, piece: Piece) -> tuple[int, int]:
    """What a piece keeps of X and Y for all its ridges, and of its layers for all scales."""
    held = []
    for group in piece.groups:
        plan, width = posed.plan(group[0], piece.ridges[0]), posed.layers[group[0]].rows.shape[1]
        counts = len(group), len(posed.scales), len(piece.ridges)
        held.append(plan.shared_bytes(posed.problem.dtype, width, *counts))
    return held[0][0], sum(by_layer for _, by_layer in held)


def _cut(posed: Posed, piece: Piece, memory: int) -> Iterator[Piece]:
    by_ridge, by_layer = held_bytes(posed, piece)
    groups, ridges = piece
    ridge_parts = [Piece(groups, part) for part in _even_parts(ridges, 2 * by_ridge / memory)]
    if 2 * by_layer <= memory:
        yield from ridge_parts
        return
    for group in groups:
        need = 2 * held_bytes(posed, Piece([group], ridges))[1] / memory
        yield from (
            Piece([part], p.ridges) for part in _even_parts(group, need) for p in ridge_parts
        )


def _even_parts(items: list[int], parts: float) -> list[list[int]]:
    """Of one length, so that they compile once: the last may overlap the one before it."""
    most = max(1, math.floor(len(items) / max(parts, 1)))
    size = math.ceil(len(items) / math.ceil(len(items) / most))
    starts = (min(start, len(items) - size) for start in range(0, len(items), size))
    return [items[start : start + size] for start in starts]


def _as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, Relative) and np.ndim(values.rho) == 1:
        return [Relative(rho) for rho in _as_list(name, values.rho)]
    if isinstance(values, Array | np.ndarray) and values.ndim == 1:
        values = list(values if is_traced(values) else np.asarray(values))
    if not isinstance(values, Sequence) or isinstance(values, str) or not values:
        raise ValueError(f"{name} must be a list of at least one value, not {values!r}")
    return list(values)


def _checked_scales(scales: Any, kernel: BaseKernel) -> tuple[list[Any], list[Valid]]:
    values = _as_list("scales", scales)
    valid = [checks.require_scalar(f"scales[{i}]", scale) for i, scale in enumerate(values)]
    if not has_bandwidth(kernel) and not (
        len(values) == 1 and (is_traced(values) or values[0] == 1)
    ):
        raise ValueError(f"scales multiply the bandwidth on H, and {kernel!r} has none")
    return values, valid


def _checked_ridges(ridges: Any, finite: bool) -> tuple[list[Any], list[Valid]]:
    values, valid = [], []
    for place, given in enumerate(_as_list("ridges", ridges)):
        if isinstance(given, tuple | list):
            raise ValueError(f"ridges[{place}] must be one ridge for all views, not {given!r}")
        ridge, ok = checked_ridge(f"every view, ridges[{place}],", given, finite=finite)
        values.append(ridge)
        valid.append(ok)
    return values, valid

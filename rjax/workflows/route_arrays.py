"""From named arrays to a report."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rjax.report.content import Layer, Report
from rjax.routing.diagnostics import ConvergenceWarning
from rjax.stats.evaluate import PERMUTATIONS
from rjax.stats.groups import FEWEST_GROUPS
from rjax.stats.validate import Validation, validate
from rjax.workflows import advice
from rjax.workflows.dataset import Dataset, assemble
from rjax.workflows.examples import extremes
from rjax.workflows.settings import Settings

Progress = Callable[[str], None]


def route_arrays(
    arrays: Mapping[str, np.ndarray], settings: Settings, *, source: str, progress: Progress
) -> Report:
    data = assemble(arrays, settings)
    x_kernel, h_kernel, y_kernel = settings.kernels()

    def about(name: str, kernel: Any) -> list[str]:
        return list(advice.about_view(name, data.views[name], kernel, settings.standardize))

    shared = about(settings.x, x_kernel) + about(settings.y, y_kernel)
    few_groups = 0 < data.group_count < FEWEST_GROUPS
    if few_groups and not settings.shifts:
        shared.append(advice.about_few_groups(data.group_count))
    shifts = settings.shifts or few_groups

    layers = []
    for number, name in enumerate(settings.h, 1):
        progress(f"Routing and testing {name} ({number} of {len(settings.h)})")
        layers.append(_route_layer(name, data, settings, shifts, about(name, h_kernel) + shared))
    return Report(_describe(settings, data, source, shifts), layers)


def _route_layer(
    name: str, data: Dataset, settings: Settings, shifts: bool, notes: list[str]
) -> Layer:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the report says so itself
        validation = validate(
            *(data.views[view] for view in (settings.x, name, settings.y)),
            groups=data.groups if data.group_count > 1 else None,
            shifts=shifts,
            k=settings.k,
            kernel=settings.kernels(),
            ridge=settings.ridge,
            method=settings.method,
            key=jax.random.key(settings.seed),
        )
    return describe_layer(name, validation, data, notes)


def describe_layer(name: str, validation: Validation, data: Dataset, notes: list[str]) -> Layer:
    scores = validation.routing.scores(h=data.views[name])
    notes = list(dict.fromkeys([*advice.about_result(validation), *notes]))
    return Layer(name, validation, notes, extremes(scores.w, data), extremes(scores.w_tilde, data))


def _describe(settings: Settings, data: Dataset, source: str, shifts: bool) -> dict[str, Any]:
    permuted = "rows" if data.groups is None else "whole groups"
    kernels = [
        f"{name}, standardized" if settings.standardize and not kernel.compares_labels else name
        for name, kernel in zip(settings.kernel, settings.kernels(), strict=True)
    ]
    return {
        "source": source,
        "x": settings.x,
        "h": list(settings.h),
        "y": settings.y,
        "labels": settings.labels,
        "k": list(settings.k),
        "kernels": dict(zip("xhy", kernels, strict=True)),
        "standardize": settings.standardize,
        "ridge": "Relative(0.1/√N)" if settings.ridge is None else repr(settings.ridge),
        "method": "auto" if settings.method is None else repr(settings.method),
        "groups": data.group_count,
        "null": "circular shifts" if shifts else f"permutations of {permuted}",
        "permutations": PERMUTATIONS,
        "seed": settings.seed,
    }

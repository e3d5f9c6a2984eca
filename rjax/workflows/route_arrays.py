"""From named arrays to a report."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rjax.calculus.depth import across_layers
from rjax.report.content import DepthView, Layer, Report
from rjax.routing.covariates import regress_out
from rjax.routing.diagnostics import unannounced
from rjax.routing.weights import row_shares
from rjax.stats.evaluate import PERMUTATIONS
from rjax.stats.groups import FEWEST_GROUPS
from rjax.stats.intervals import FEWEST_UNITS, intervals
from rjax.stats.splits import independent_units, take
from rjax.stats.validate import Validation
from rjax.workflows import advice
from rjax.workflows.dataset import Dataset, assemble
from rjax.workflows.examples import Labeling, extremes
from rjax.workflows.settings import Settings
from rjax.workflows.validate_layers import validate_layers

Progress = Callable[[str], None]

_UNWHITENED_ROWS = 1024  # each step of depth takes several dense decompositions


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
    with unannounced():
        validations, grid = validate_layers(data, settings, shifts, progress)
        for name, validation in zip(settings.h, validations, strict=True):
            layer = describe_layer(name, validation, data, about(name, h_kernel) + shared)
            layers.append(_with_intervals(layer, data, settings, shifts, progress))
        depth = _depth(layers, data, settings, progress) if len(layers) > 1 else None
    kinds = data.covariates.kinds if data.covariates else {}
    job = describe_job(settings, source, kinds, data.group_count, shifts)
    return Report(job, layers, depth=depth, grid=grid)


def describe_layer(name: str, validation: Validation, data: Dataset, notes: list[str]) -> Layer:
    routing, view = validation.routing, data.views[name]
    shares = row_shares(None, len(view), routing.R.dtype)
    scores = regress_out(
        routing.scores(h=view), data.covariates and data.covariates.columns, shares
    )
    notes = list(dict.fromkeys([*advice.about_result(validation), *notes]))
    labels = None if data.labels is None else data.labels.take
    rows = (
        Labeling(data.row_shape, labels, data.labels_are_pieces),
        np.arange(len(view)),
        len(view),
    )
    encoder, decoder = extremes(scores.w, *rows), extremes(scores.w_tilde, *rows)
    return Layer(name, validation, notes, encoder, decoder)


def _with_intervals(
    layer: Layer, data: Dataset, settings: Settings, shifts: bool, progress: Progress
) -> Layer:
    routing, rows = layer.validation.routing, layer.validation.fitted_rows
    groups = take(data.groups, rows)
    if settings.resamples == 0 or not routing.converged:
        return layer
    if independent_units(groups, shifts, len(rows)).max() + 1 < FEWEST_UNITS:
        return layer._replace(warnings=[*layer.warnings, advice.NO_INTERVALS["rows"]])

    progress(f"Resampling {layer.name} for intervals; --resamples 0 skips this")
    views = [take(data.views[name], rows) for name in (settings.x, layer.name, settings.y)]
    options = {"groups": groups, "shifts": shifts, "resamples": settings.resamples}
    found = intervals(routing, *views, key=jax.random.key(settings.seed), **options)
    if not found.converged:
        return layer._replace(warnings=[*layer.warnings, advice.NO_INTERVALS["fit"]])
    return layer._replace(intervals=found)


def _depth(layers: list[Layer], data: Dataset, settings: Settings, progress: Progress) -> DepthView:
    progress("Following the routing through depth")
    rows = layers[0].validation.fitted_rows  # one key splits every layer alike
    x, y, *hs = (take(data.views[name], rows) for name in (settings.x, settings.y, *settings.h))
    subset = np.sort(np.random.default_rng(settings.seed).permutation(len(rows))[:_UNWHITENED_ROWS])
    routings = [layer.validation.routing for layer in layers]
    return DepthView(across_layers(routings, x, hs, y, subset=subset), len(subset))


def describe_job(
    settings: Settings, source: str, covariates: dict[str, str], groups: int, shifts: bool
) -> dict[str, Any]:
    permuted = "whole groups" if groups else "rows"
    return {
        "source": source,
        "x": settings.x,
        "h": list(settings.h),
        "y": settings.y,
        "labels": settings.labels,
        "covariates": covariates,
        **settings.describe_fit(),
        "groups": groups,
        "null": "circular shifts" if shifts else f"permutations of {permuted}",
        "permutations": PERMUTATIONS,
        "streamed": None,
    }

"""From a file of activations to a report: fit one half of the rows, and test on the other.

Only the fit knows whether the file is streamed. Intervals, depth and a grid need it in memory.
"""

import collections
import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rjax.calculus.depth import across_layers
from rjax.inputs.batches import Arrays, as_batch, as_given, select, view_name
from rjax.inputs.reservoir import sample
from rjax.io.arrays import ArraySource, Loaded, open_arrays
from rjax.numerics.memory import free_bytes
from rjax.report.content import DepthView, GridView, Layer, Report
from rjax.routing import advice
from rjax.routing.diagnostics import unannounced
from rjax.routing.grid import read_layers, route_layers
from rjax.routing.landmarks import Pairs, most_landmarks, refined_for, routing_pairs
from rjax.routing.options import ENDLESS, Options
from rjax.routing.results import Routing
from rjax.routing.stream import finalize, sample_size
from rjax.stats.evaluate import PERMUTATIONS
from rjax.stats.evaluate_stream import TESTED_ROWS, HeldOut
from rjax.stats.evidence import Validation
from rjax.stats.intervals import TooFewUnitsError, intervals
from rjax.stats.splits import FEWEST_GROUPS
from rjax.stats.sweep import sweep
from rjax.workflows.files.file_rows import NO_MASK, POSITION, USUAL_MASK, Block, FileRows
from rjax.workflows.files.memory_budget import layers_per_pass
from rjax.workflows.files.output import Progress, require_writable, scratch_folder, write_report
from rjax.workflows.files.settings import Settings
from rjax.workflows.files.top_rows import TopRows
from rjax.workflows.route_stream import fold_stream

CHECKPOINTS = ".rjax-checkpoints"
_UNWHITENED_ROWS = 1024  # each step of depth takes several dense decompositions
_FEW_GROUPS = (
    "With only {} group{} of rows, the test shifts rows instead of permuting whole groups, so a "
    f"mode that only tracks position can look significant. Bring {FEWEST_GROUPS} groups or more."
)
_TOO_FEW_FOR_INTERVALS = (
    "There are too few independent rows or groups for intervals, or a few groups hold most of the "
    "rows. Bring more of them."
)
_HALF_FAILED = "No intervals: a fit to half the rows did not converge. Raise --relative-ridge."


class Streaming(NamedTuple):
    """How many layers share a pass over the file, the folder for their fits, and the bytes free."""

    layers: int
    checkpoints: Path
    memory: float = math.inf


def route_file(
    path: Path,
    settings: Settings,
    out: Path,
    *,
    progress: Progress,
    memory: float | None = None,
    stream: bool = False,
) -> Report:
    """`memory` is the number of bytes to stay under; None is what the system has free.

    The file is streamed if `stream` is set, or if its arrays do not fit.
    """
    require_writable(out)
    source = open_arrays(path)
    headers = {name: source.header(name) for name in settings.array_names()}
    memory = memory or free_bytes()
    layers = layers_per_pass(headers, settings, memory, stream=stream)
    with contextlib.ExitStack() as stack:
        streaming = None
        if layers is None:
            # Unless the file has such an array, `position` stands for the last axis of the rows.
            extra = [n for n in settings.covariates if n != POSITION or n in source.names]
            extra += [
                n
                for n in [settings.mask or USUAL_MASK]
                if n != NO_MASK and (settings.mask or n in source.names)
            ]
            source = Loaded(path, {name: source.read(name) for name in (*headers, *extra)})
        else:
            streaming = Streaming(
                layers, stack.enter_context(scratch_folder(out / CHECKPOINTS)), memory
            )
        report = report_on(FileRows(source, settings), progress, streaming)
        write_report(report, out, progress)
    return report


@unannounced()
def report_on(rows: FileRows, progress: Progress, streaming: Streaming | None = None) -> Report:
    settings, names = rows.settings, rows.settings.h
    if streaming is not None:
        for name in names[streaming.layers :]:  # so that no layer fails after others have run
            progress(f"Checking {name}")
            collections.deque(rows.view(name, "h"), 0)
        layers = []
        for start in range(0, len(names), streaming.layers):
            some = names[start : start + streaming.layers]
            fitted = _fit_stream(rows, some, streaming, progress)
            layers += _test(rows, *fitted, TESTED_ROWS, progress)
        left_out = ["intervals"] * (settings.resamples != 0) + ["depth"] * (len(names) > 1)
        return Report(_describe(rows, {"left_out": left_out, "tested_rows": TESTED_ROWS}), layers)

    ((whole, _, is_fitted, _),) = rows.batches(names, rows.size)
    half, options = select(whole, is_fitted), settings.options.but(seed=rows.split[0].fit_seed)
    # Quoted, so that no layer can share the name of an outer view.
    named = [(repr(n), half[view_name("h", n)], options.kernels["h"]) for n in names]
    given = {"weights": None, "covariates": half.get("covariates")}
    checked, kernels = read_layers(options, half["x"], named, half["y"], **given)
    progress(f"Routing {', '.join(names)}")
    routings = [each[0] for each in route_layers(checked, kernels, options, settings.k)]
    layers = _test(rows, dict(zip(names, routings, strict=True)), half, rows.count, progress)
    layers, depth = [_with_intervals(layer, rows, half, progress) for layer in layers], None
    if len(names) > 1:
        progress("Following the routing through depth")
        order = np.random.default_rng(options.seed).permutation(len(checked))
        subset = np.sort(order[:_UNWHITENED_ROWS])
        depth = DepthView(across_layers(routings, checked, subset=subset), len(subset))
    grid = _grid(rows, whole, progress) if settings.has_grid else None
    return Report(_describe(rows, None), layers, depth=depth, grid=grid)


def _pass(rows: FileRows, names: Sequence[str], stage: str, progress: Progress) -> Iterator[Block]:
    shown = None
    for batch in rows.batches(names):
        if (tenths := 10 * batch.places[0] // rows.size) != shown:
            progress(f"{stage} {', '.join(names)}, {10 * tenths}%")
            shown = tenths
        yield batch


def _fit_stream(
    rows: FileRows, names: Sequence[str], streaming: Streaming, progress: Progress
) -> tuple[dict[str, Routing], Arrays]:
    """The routing of each layer, and a sample of the fitted rows."""

    def fitted(stage: str) -> Iterator[dict[str, Any]]:
        return (as_given(select(b.rows, b.fitted)) for b in _pass(rows, names, stage, progress))

    def solve(options: Options) -> tuple[dict[str, Routing], Arrays]:
        path = streaming.checkpoints / _checkpoint_name(rows, names, options)
        drawn = as_batch(sample(fitted("Sampling"), rows=sample_size(options), key=options.seed))
        state = fold_stream(
            fitted("Resuming" if path.exists() else "Routing"), drawn, options, path
        )
        return {h: routing for (h, _), routing in finalize(state, k=settings.k).items()}, drawn

    def within_memory(options: Options) -> tuple[dict[str, Routing], Arrays]:
        if options.landmarks:
            headers = {name: rows.source.header(name) for name in settings.array_names()}
            own = dataclasses.replace(settings, options=options)
            layers_per_pass(headers, own, streaming.memory / len(names), stream=True)
        return solve(options)

    def pairs_of(found: tuple[dict[str, Routing], Arrays]) -> Pairs:
        return [pair for routing in found[0].values() for pair in routing_pairs(routing)]

    settings, count = rows.settings, rows.split[2][0]
    options, widths = settings.options.but(seed=rows.split[0].fit_seed), {}
    for role, name in (("x", settings.x), ("y", settings.y), *(("h", name) for name in names)):
        width = math.prod(rows.source.header(name).shape) // rows.size
        widths[role] = max(width, widths.get(role, 0))
    # A stream has no exact solver, so it is planned as if its rows had no end.
    return refined_for(
        within_memory, ENDLESS, widths, options, pairs_of, most_landmarks(count, count - 1)
    )


def _test(
    rows: FileRows, routings: dict[str, Routing], fitted: Arrays, most: int, progress: Progress
) -> list[Layer]:
    """One pass for the evidence and the top rows. `fitted` has some or all of the fitted rows."""
    settings, (units, design, counts) = rows.settings, rows.split
    views = {name: view_name("h", name) for name in routings}
    given = units.test_seed, rows.shifts, max(most, 128), design
    tests = {name: HeldOut(routing, *given) for name, routing in routings.items()}
    tops = {n: TopRows(r, fitted[views[n]], fitted.get("covariates")) for n, r in routings.items()}
    for batch, places, _, is_tested in _pass(rows, list(routings), "Testing", progress):
        tested = select(batch, is_tested)
        for name, view in views.items():
            tops[name].add(batch[view], batch.get("covariates"), places)
            if is_tested.any():
                tests[name].add(tested, {"x": "x", "h": view, "y": "y"})

    shared, layers = [*advice.about_padding(rows.found_padding)], []
    if 0 < rows.group_count < FEWEST_GROUPS and not settings.shifts:
        shared.append(_FEW_GROUPS.format(rows.group_count, "s" * (rows.group_count > 1)))
    parts: dict[str, Any] = dict.fromkeys(("fitted_rows", "held_out_rows"), np.zeros(0, np.int32))
    for name, routing in routings.items():
        found = Validation(**vars(tests[name].result()), routing=routing, **parts)
        notes = advice.spelled(
            [*found.sentences((settings.x, name, settings.y)), *shared], command=True
        )
        extremes = tops[name].extremes(rows.row_shape, rows.labels)
        layers.append(Layer(name, found, notes, *extremes, counts=counts))
    return layers


def _with_intervals(layer: Layer, rows: FileRows, fitted: Arrays, progress: Progress) -> Layer:
    settings, routing, groups = rows.settings, layer.validation.routing, fitted.get("groups")
    if settings.resamples == 0 or not routing.converged:
        return layer
    progress(f"Resampling {layer.name} for intervals; --resamples 0 skips this")
    views = fitted["x"], fitted[view_name("h", layer.name)], fitted["y"]
    given = {"groups": groups, "shifts": rows.shifts, "resamples": settings.resamples}
    try:
        found = intervals(routing, *views, key=settings.options.seed, **given)
    except TooFewUnitsError:
        return layer._replace(warnings=[*layer.warnings, _TOO_FEW_FOR_INTERVALS])
    if not found.converged:
        return layer._replace(warnings=[*layer.warnings, _HALF_FAILED])
    return layer._replace(intervals=found)


def _grid(rows: FileRows, whole: Arrays, progress: Progress) -> GridView:
    settings, options, (scales, ridges) = rows.settings, rows.settings.options, rows.settings.grid()
    progress(f"Routing {len(settings.h)} × {len(scales)} × {len(ridges)} layers, scales and ridges")
    found = sweep(
        whole["x"],
        as_given(whole)["h"],
        whole["y"],
        scales=scales,
        ridges=ridges,
        held_out=0.5,
        groups=whole.get("groups"),
        shifts=rows.shifts,
        permutations=1,
        k=settings.k,
        kernel=[options.kernels[role] for role in "xhy"],
        method=options.method,
        covariates=whole.get("covariates"),
        key=options.seed,
    )
    return GridView(found, scales, ridges, (scales.index(1), ridges.index(settings.ridge)))


def _describe(rows: FileRows, streamed: dict[str, Any] | None) -> dict[str, Any]:
    settings, permuted = rows.settings, "whole groups" if rows.group_count else "rows"
    return {
        "source": rows.source.path.resolve().name,
        "x": settings.x,
        "h": list(settings.h),
        "y": settings.y,
        "labels": settings.labels,
        "covariates": rows.covariate_kinds,
        **settings.describe_fit(),
        "mask": rows.mask if rows.mask in rows.source.names else None,
        "padding": rows.size - rows.count,
        "groups": rows.group_count,
        "null": "circular shifts" if rows.split[1].shifts else f"permutations of {permuted}",
        "permutations": PERMUTATIONS,
        "streamed": streamed,
    }


def _checkpoint_name(rows: FileRows, layers: Sequence[str], options: Options) -> str:
    """Another job, or a file that has changed, starts afresh."""
    settings, source = rows.settings, rows.source
    assert isinstance(source, ArraySource)
    arrays = settings.x, *layers, settings.y, settings.groups, rows.mask, *settings.covariates
    fit = settings.describe_fit() | {"k": None, "float64": jax.config.read("jax_enable_x64")}
    text = ascii(
        (
            arrays,
            layers,
            rows.shifts,
            rows.split[2],
            fit,
            options.landmarks,
            source.versions(arrays),
        )
    )
    return f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.safetensors"

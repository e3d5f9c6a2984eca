"""From a file of activations to a report: fit one half of the rows, and test on the other.

Only the fit knows whether the file is streamed. Intervals, depth and a grid need it in memory.
"""

import collections
import contextlib
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rjax.calculus.depth import across_layers
from rjax.inputs.batches import CHUNK_ROWS, Arrays, as_batch, as_given, select, view_name
from rjax.inputs.reservoir import sample
from rjax.io.arrays import ArraySource, Loaded, open_arrays
from rjax.numerics.memory import free_bytes
from rjax.report.content import DepthView, GridView, Layer, Report
from rjax.routing.diagnostics import unannounced
from rjax.routing.grid import read_layers, route_layers
from rjax.routing.results import Routing
from rjax.routing.stream import finalize, sample_size
from rjax.stats.evaluate import PERMUTATIONS, Validation
from rjax.stats.evaluate_stream import TESTED_ROWS, HeldOut
from rjax.stats.intervals import FEWEST_UNITS, intervals
from rjax.stats.splits import FEWEST_GROUPS, independent_units
from rjax.stats.sweep import sweep
from rjax.workflows.files import advice
from rjax.workflows.files.file_rows import POSITION, FileRows
from rjax.workflows.files.memory_budget import layers_per_pass
from rjax.workflows.files.output import Progress, require_writable, write_report
from rjax.workflows.files.settings import Settings
from rjax.workflows.files.top_rows import TopRows
from rjax.workflows.route_stream import fold_stream

CHECKPOINTS = ".rjax-checkpoints"
_UNWHITENED_ROWS = 1024  # each step of depth takes several dense decompositions


class Streaming(NamedTuple):
    """How many layers share a pass over the file, and the folder where their fits are saved."""

    layers: int
    checkpoints: Path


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
    layers = layers_per_pass(headers, settings, memory or free_bytes(), stream=stream)
    with contextlib.ExitStack() as stack:
        streaming = None
        if layers is None:
            # Unless the file has such an array, `position` stands for the last axis of the rows.
            extra = [n for n in settings.covariates if n != POSITION or n in source.names]
            source = Loaded(path, {name: source.read(name) for name in (*headers, *extra)})
        else:
            streaming = Streaming(layers, stack.enter_context(_checkpoint_folder(out)))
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
            fitted = _fit_stream(rows, some, streaming.checkpoints, progress)
            layers += _test(rows, *fitted, TESTED_ROWS, progress)
        left_out = ["intervals"] * (settings.resamples != 0) + ["depth"] * (len(names) > 1)
        return Report(_describe(rows, {"left_out": left_out, "tested_rows": TESTED_ROWS}), layers)

    ((whole, held_out),) = rows.batches(names, rows.count)
    half, options = select(whole, ~held_out), settings.options.but(seed=rows.split.fit_seed)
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


def _pass(
    rows: FileRows, names: Sequence[str], stage: str, progress: Progress
) -> Iterator[tuple[Arrays, np.ndarray]]:
    """Each batch of the file, and which of its rows are held out."""
    shown = None
    for number, batch in enumerate(rows.batches(names)):
        if (tenths := 10 * number * CHUNK_ROWS // rows.count) != shown:
            progress(f"{stage} {', '.join(names)}, {10 * tenths}%")
            shown = tenths
        yield batch


def _fit_stream(
    rows: FileRows, names: Sequence[str], checkpoints: Path, progress: Progress
) -> tuple[dict[str, Routing], Arrays]:
    """The routing of each layer, and a sample of the fitted rows."""

    def fitted(stage: str) -> Iterator[dict[str, Any]]:
        return (as_given(select(b, ~held)) for b, held in _pass(rows, names, stage, progress))

    options = rows.settings.options.but(seed=rows.split.fit_seed)
    size, path = sample_size(options.method), checkpoints / _checkpoint_name(rows, names)
    drawn = as_batch(sample(fitted("Sampling"), rows=size, key=options.seed))
    state = fold_stream(fitted("Resuming" if path.exists() else "Routing"), drawn, options, path)
    return {h: routing for (h, _), routing in finalize(state, k=rows.settings.k).items()}, drawn


def _test(
    rows: FileRows, routings: dict[str, Routing], fitted: Arrays, most: int, progress: Progress
) -> list[Layer]:
    """One pass for the evidence and the top rows. `fitted` has some or all of the fitted rows."""
    settings, split, views = rows.settings, rows.split, {n: view_name("h", n) for n in routings}
    tests = {
        n: HeldOut(r, split.test_seed, rows.shifts, max(most, 128)) for n, r in routings.items()
    }
    tops = {n: TopRows(r, fitted[views[n]], fitted.get("covariates")) for n, r in routings.items()}
    for batch, held_out in _pass(rows, list(routings), "Testing", progress):
        tested = select(batch, held_out)
        for name, view in views.items():
            tops[name].add(batch[view], batch.get("covariates"))
            if held_out.any():
                tests[name].add(tested, {"x": "x", "h": view, "y": "y"})

    def about(name: str, view: str) -> list[str]:
        return list(advice.about_view(name, fitted[view], settings.options.kernels[view[0]]))

    shared = about(settings.x, "x") + about(settings.y, "y")
    if 0 < rows.group_count < FEWEST_GROUPS and not settings.shifts:
        shared.append(advice.about_few_groups(rows.group_count))
    layers, counts = [], (rows.count - split.rows, split.rows)
    parts: dict[str, Any] = dict.fromkeys(("fitted_rows", "held_out_rows"), np.zeros(0, np.int32))
    for name, routing in routings.items():
        found = Validation(**vars(tests[name].result()), routing=routing, **parts)
        notes = list(
            dict.fromkeys([*advice.about_result(found), *about(name, views[name]), *shared])
        )
        extremes = tops[name].extremes(rows.row_shape, rows.labels)
        layers.append(Layer(name, found, notes, *extremes, counts=counts))
    return layers


def _with_intervals(layer: Layer, rows: FileRows, fitted: Arrays, progress: Progress) -> Layer:
    settings, routing, groups = rows.settings, layer.validation.routing, fitted.get("groups")
    if settings.resamples == 0 or not routing.converged:
        return layer
    if independent_units(groups, rows.shifts, len(fitted["x"])).max() + 1 < FEWEST_UNITS:
        return layer._replace(warnings=[*layer.warnings, advice.NO_INTERVALS["rows"]])
    progress(f"Resampling {layer.name} for intervals; --resamples 0 skips this")
    views = fitted["x"], fitted[view_name("h", layer.name)], fitted["y"]
    given = {"groups": groups, "shifts": rows.shifts, "resamples": settings.resamples}
    found = intervals(routing, *views, key=settings.options.seed, **given)
    if not found.converged:
        return layer._replace(warnings=[*layer.warnings, advice.NO_INTERVALS["fit"]])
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
        "groups": rows.group_count,
        "null": "circular shifts" if rows.shifts else f"permutations of {permuted}",
        "permutations": PERMUTATIONS,
        "streamed": streamed,
    }


@contextlib.contextmanager
def _checkpoint_folder(out: Path) -> Iterator[Path]:
    """Gone after a success. After a failure, it stays only if it holds work to resume."""
    folder = out / CHECKPOINTS
    made = [place for place in (folder, *folder.parents) if not place.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except BaseException:
        with contextlib.suppress(OSError):
            for place in made:
                place.rmdir()
        raise
    shutil.rmtree(folder)


def _checkpoint_name(rows: FileRows, layers: Sequence[str]) -> str:
    """Another job, or a file that has changed, starts afresh."""
    settings, source = rows.settings, rows.source
    assert isinstance(source, ArraySource)
    arrays = settings.x, *layers, settings.y, settings.groups, *settings.covariates
    fit = settings.describe_fit() | {"k": None, "float64": jax.config.read("jax_enable_x64")}
    text = ascii((arrays, layers, rows.shifts, fit, source.versions(arrays)))
    return f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.safetensors"

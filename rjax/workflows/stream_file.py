"""From a file to a report, without holding the file's arrays."""

import collections
import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from rjax.io.arrays import ArraySource
from rjax.report.content import Layer, Report
from rjax.routing.diagnostics import unannounced
from rjax.routing.results import Routing
from rjax.routing.streaming import reservoir
from rjax.routing.streaming.batches import Reader, Rows, length
from rjax.stats.evaluate_stream import TESTED_ROWS, HeldOut
from rjax.stats.groups import FEWEST_GROUPS
from rjax.stats.validate import Validation
from rjax.workflows import advice
from rjax.workflows.file_rows import FileRows
from rjax.workflows.route_arrays import Progress, describe_job
from rjax.workflows.route_stream import route_stream
from rjax.workflows.settings import Settings
from rjax.workflows.top_rows import TopRows

CHECKPOINTS = ".rjax-checkpoints"


def stream_file(
    source: ArraySource, settings: Settings, checkpoints: Path, *, progress: Progress
) -> Report:
    """Each layer's fit is saved in the folder `checkpoints`, and resumed from there."""
    rows = FileRows(source, settings)
    for name in settings.h[1:]:  # so that no layer fails after others have run
        progress(f"Checking {name}")
        collections.deque(rows.view(name, settings.kernels()[1]), 0)
    with unannounced():
        layers = [_route_layer(rows, name, checkpoints, progress) for name in settings.h]

    left_out = ["intervals"] * (settings.resamples != 0) + ["depth"] * (len(layers) > 1)
    job = describe_job(
        settings, source.path.resolve().name, rows.covariate_kinds, rows.group_count, rows.shifts
    )
    return Report(job | {"streamed": {"left_out": left_out, "tested_rows": TESTED_ROWS}}, layers)


@contextlib.contextmanager
def checkpoint_folder(out: Path) -> Iterator[Path]:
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


def _route_layer(rows: FileRows, name: str, checkpoints: Path, progress: Progress) -> Layer:
    settings = rows.settings
    sample_key, route_key, test_key = jax.random.split(jax.random.key(settings.seed), 3)

    def batches(stage: str) -> Iterator[Rows]:
        return (batch for _, batch in _announced(rows, name, False, stage, progress))

    size = reservoir.sample_size(settings.method)
    sample = reservoir.sample(batches("Sampling"), rows=size, key=sample_key)
    checkpoint = checkpoints / _checkpoint_name(rows, name)
    routing = route_stream(
        batches("Resuming" if checkpoint.exists() else "Routing"),
        k=settings.k,
        kernel=settings.kernels(),
        ridge=settings.ridge,
        method=settings.method,
        sample=sample,
        checkpoint=checkpoint,
        key=route_key,
    )
    held_out = HeldOut(routing, shifts=rows.shifts, tested_rows=TESTED_ROWS, key=test_key)
    top = TopRows(routing, sample)
    for places, chunk in _in_chunks(_announced(rows, name, True, "Testing", progress)):
        top.add(places, held_out.add(chunk), chunk.get("covariates"))

    unlisted = jax.numpy.zeros(0, np.int32)
    validation = Validation(
        **vars(held_out.result()), routing=routing, fitted_rows=unlisted, held_out_rows=unlisted
    )
    notes = [*advice.about_result(validation), *_about_views(rows, name, sample)]
    counts = _fitted_count(routing), held_out.kept.seen
    return Layer(name, validation, list(dict.fromkeys(notes)), *top.extremes(rows), counts=counts)


def _announced(
    rows: FileRows, name: str, held_out: bool, stage: str, progress: Progress
) -> Iterator[tuple[np.ndarray, Rows]]:
    layers, shown = rows.settings.h, None
    for places, batch in rows.part(name, held_out=held_out):
        if len(places) and (tenths := 10 * int(places[0]) // rows.count) != shown:
            progress(f"{stage} {name} ({layers.index(name) + 1} of {len(layers)}), {10 * tenths}%")
            shown = tenths
        yield places, batch


def _in_chunks(part: Iterator[tuple[np.ndarray, Rows]]) -> Iterator[tuple[np.ndarray, Rows]]:
    """The same rows and their numbers, in full chunks."""
    waiting = [np.zeros(0, np.int64)]

    def batches() -> Iterator[Rows]:
        for places, batch in part:
            waiting.append(places)
            yield batch

    for _, chunk in Reader(batches()).chunks():
        places, rest = np.split(np.concatenate(waiting), [length(chunk)])
        waiting[:] = [rest]
        yield places, chunk


def _about_views(rows: FileRows, layer: str, sample: Rows) -> Iterator[str]:
    settings = rows.settings
    names = settings.x, layer, settings.y
    for role, name, kernel in zip("xhy", names, settings.kernels(), strict=True):
        yield from advice.about_view(name, sample[role], kernel, settings.standardize)
    if 0 < rows.group_count < FEWEST_GROUPS and not settings.shifts:
        yield advice.about_few_groups(rows.group_count)


def _fitted_count(routing: Routing) -> int:
    assert routing.provenance.streamed is not None
    return int(routing.provenance.streamed)


def _checkpoint_name(rows: FileRows, layer: str) -> str:
    """Another job, or a file that has changed, starts afresh."""
    settings, source = rows.settings, rows.source
    job = (settings.x, layer, settings.y, settings.groups, settings.covariates, rows.shifts)
    fit = settings.describe_fit() | {"k": None, "float64": jax.config.read("jax_enable_x64")}
    text = ascii((job, fit, source.versions([*job[:4], *settings.covariates])))
    return f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.safetensors"

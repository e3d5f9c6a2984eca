"""From a file of activations to a report in a folder."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil

from rjax.io.arrays import Header, open_arrays
from rjax.io.atomic import write_files
from rjax.report.content import ComparisonReport, Report
from rjax.report.document import to_json
from rjax.routing.plan import ViewShape, make_plan
from rjax.workflows.covariates import POSITION
from rjax.workflows.dataset import row_shape_of
from rjax.workflows.route_arrays import Progress, route_arrays
from rjax.workflows.settings import Settings

PAGE, DOCUMENTS = "report.html", {Report: "routing.json", ComparisonReport: "comparison.json"}


def route_file(
    path: Path, settings: Settings, out: Path, *, progress: Progress, memory: float | None = None
) -> Report:
    """`memory` is the number of bytes to stay under; None is what the system has free."""
    require_writable(out)
    source = open_arrays(path)
    headers = {name: source.header(name) for name in settings.array_names()}
    _require_room(headers, settings, memory or psutil.virtual_memory().available)
    # Unless the file has such an array, `position` stands for the last axis of the rows.
    extra = [name for name in settings.covariates if name != POSITION or name in source.names]
    arrays = {name: source.read(name) for name in (*headers, *extra)}
    report = route_arrays(arrays, settings, source=path.resolve().name, progress=progress)
    write_report(report, out, progress)
    return report


def require_writable(out: Path) -> None:
    """Fail before the work, not after it."""
    nearest = next(place for place in (out, *out.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write to {out}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write to {out}: {nearest} is not writable")


def write_report(report: Report | ComparisonReport, out: Path, progress: Progress) -> None:
    # Matplotlib takes a second to load, which a refused job should not wait for.
    from rjax.report.page import to_html

    progress("Drawing the report")
    texts = {PAGE: to_html(report), DOCUMENTS[type(report)]: to_json(report)}
    out.mkdir(parents=True, exist_ok=True)
    write_files(
        {out / name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    )


def _require_room(headers: Mapping[str, Header], settings: Settings, memory: float) -> None:
    rows = math.prod(row_shape_of({name: h.shape for name, h in headers.items()}, settings))
    held = sum(header.nbytes for header in headers.values())
    for layer in settings.h:
        names = (settings.x, layer, settings.y)
        views = [
            ViewShape(name, kernel, math.prod(headers[name].shape) // rows, settings.unregularized)
            for name, kernel in zip(names, settings.kernels(), strict=True)
        ]
        working = make_plan(rows - rows // 2, views, settings.method).working_bytes(np.dtype("f4"))
        # Each view is copied when it is split and when it goes to the device; scores are N × k.
        data = held + 2 * sum(headers[name].nbytes for name in names) + 24 * rows * sum(settings.k)
        if data + working > memory:
            remedy = (
                "use --method nystrom with fewer --landmarks"
                if working > data
                else "bring fewer rows"
            )
            raise MemoryError(
                f"routing {rows:,} rows of {layer} needs about {(data + working) / 1e9:,.1f} GB of "
                f"memory, and {memory / 1e9:,.1f} GB is available; {remedy}"
            )

"""From a file of activations to a report in a folder."""

import os
from pathlib import Path

from rjax.io.arrays import open_arrays
from rjax.io.atomic import write_files
from rjax.numerics.memory import free_bytes
from rjax.report.content import ComparisonReport, Report
from rjax.report.document import to_json
from rjax.workflows.covariates import POSITION
from rjax.workflows.room import must_stream
from rjax.workflows.route_arrays import Progress, route_arrays
from rjax.workflows.settings import Settings
from rjax.workflows.stream_file import checkpoint_folder, stream_file

PAGE, DOCUMENTS = "report.html", {Report: "routing.json", ComparisonReport: "comparison.json"}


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
    if must_stream(headers, settings, memory, asked=stream):
        with checkpoint_folder(out) as checkpoints:
            report = stream_file(source, settings, checkpoints, progress=progress)
            write_report(report, out, progress)
        return report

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

"""Writing a report's page and JSON to a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from rjax.io.atomic import write_files
from rjax.report.content import ComparisonReport, Report
from rjax.report.document import to_json

Progress = Callable[[str], None]
PAGE, DOCUMENTS = "report.html", {Report: "routing.json", ComparisonReport: "comparison.json"}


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

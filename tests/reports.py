"""The report that the command would make of some arrays."""

from pathlib import Path

from rjax.io.arrays import Loaded
from rjax.workflows.files.file_rows import FileRows
from rjax.workflows.files.route_file import report_on
from rjax.workflows.files.settings import Settings, named_options


def report_of(arrays, layers, *, kernel, ridge=None, method=None, **rest):
    settings = Settings("x", layers, "y", named_options(kernel, False, ridge, method), **rest)
    return report_on(FileRows(Loaded(Path("arrays"), arrays), settings), lambda _: None)

"""The folder of a report: keeping it for one run, and writing the page and the JSON to it."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from rjax.inputs.paths import as_path, is_bucket, writing
from rjax.io.atomic import write_files
from rjax.report.content import ComparisonReport, Report, TraceReport
from rjax.report.document import to_json

Progress = Callable[[str], None]
PAGE = "report.html"
DOCUMENTS = {Report: "routing.json", ComparisonReport: "comparison.json", TraceReport: "trace.json"}
LOCK = ".rjax-lock"
# How those of every release begin.
_JSON_START = b'{\n "format": '
_PAGE_START = (
    b'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    b'<link rel="icon" href="data:,">\n<title>'
)

_claims: dict[Path, bytes] = {}  # the mark that this process left in each folder of a bucket


@contextlib.contextmanager
def reserved(given: str | os.PathLike[str]) -> Iterator[Path]:
    """Keep other runs from writing to a folder. After a failure, no empty new folder stays."""
    out = as_path(given)
    require_writable(out)
    _require_no_others(out)
    with _claimed(out) if is_bucket(out) else _locked(out):
        yield out


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Make a folder for files that go after a success, and stay after a failure to resume from."""
    with _made(folder):
        yield folder
    for file in list(folder.iterdir()) if folder.exists() else []:
        file.unlink(missing_ok=True)
    if not is_bucket(folder):
        folder.rmdir()


def require_writable(out: Path) -> None:
    """Fail before the work, not after it."""
    if is_bucket(out):  # its rights show only in a write, which `reserved` makes
        if out.exists() and not out.is_dir():
            raise NotADirectoryError(f"cannot write to {out}: it is not a folder")
        return
    nearest = next(place for place in (out, *out.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write to {out}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write to {out}: {nearest} is not writable")


def write_report(
    report: Report | ComparisonReport | TraceReport, out: Path, progress: Progress
) -> None:
    # Matplotlib takes a second to load, which a refused job should not wait for.
    from rjax.report.page import to_html

    progress("Drawing the report")
    texts = {PAGE: to_html(report), DOCUMENTS[type(report)]: to_json(report)}
    if out in _claims and not _is_ours(out):
        raise BlockingIOError(f"a later run has taken {out}; give each run its own --out")
    _require_no_others(out)
    with _made(out):
        write_files(
            {out / name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        )


def _require_no_others(out: Path) -> None:
    """Refuse to replace a page, or its JSON, that rjax did not write."""
    for name, start in {
        PAGE: _PAGE_START,
        **dict.fromkeys(DOCUMENTS.values(), _JSON_START),
    }.items():
        if (out / name).exists() and not (out / name).is_dir():
            with (out / name).open("rb") as file:
                if file.read(len(start)) not in (start, b""):
                    raise FileExistsError(
                        f"{out / name} was not written by rjax; move it, or give another --out"
                    )


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Hold a lock of the operating system, which ends with the process, however that ends."""
    lock = filelock.FileLock(out / LOCK, timeout=0)
    with _made(out):
        with writing(out / LOCK), contextlib.suppress(filelock.Timeout):
            lock.acquire()
        if not lock.is_locked:
            raise BlockingIOError(f"another run is writing to {out}; wait, or give another --out")
        try:
            yield
        finally:
            # While it is held, so that it is never another run's. Windows removes it on release.
            with contextlib.suppress(OSError):
                (out / LOCK).unlink()
            lock.release()


@contextlib.contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """Mark a folder in a bucket as this run's.

    Nothing there tells a killed run from a live one, so the later run wins, and the earlier one
    finds out before it writes.
    """
    mark = secrets.token_hex(16).encode()
    with writing(out / LOCK):
        (out / LOCK).write_bytes(mark)
    _claims[out] = mark
    try:
        yield
    finally:
        if _is_ours(out):
            (out / LOCK).unlink(missing_ok=True)
        del _claims[out]


def _is_ours(out: Path) -> bool:
    try:
        return (out / LOCK).read_bytes() == _claims[out]
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make a folder and its parents, and after a failure remove those that are new and empty."""
    places = () if is_bucket(folder) else (folder, *folder.parents)  # a bucket needs no folders
    new = [place for place in places if not place.exists()]
    try:
        if new:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for place in new:
                place.rmdir()
        raise

"""From two files of activations to a comparison in a folder."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from rjax.calculus.cka import cka_map
from rjax.calculus.comparison import compare
from rjax.inputs.sequences import without_padding
from rjax.io.arrays import Header, Loaded, open_arrays
from rjax.numerics.memory import free_bytes, too_large
from rjax.report.content import ComparisonReport, LayerMap
from rjax.routing import advice
from rjax.routing.diagnostics import unannounced
from rjax.routing.options import make_plan
from rjax.workflows.files.file_rows import FileRows, as_text, mask_name, row_shape_of
from rjax.workflows.files.output import Progress, require_writable, write_report
from rjax.workflows.files.settings import Settings

_MAP_ROWS = 1024
_SAME_INPUT = 1e-4  # of the inputs' spread: what recomputing them may change


def compare_files(
    paths: Sequence[Path],
    settings: Settings,
    out: Path,
    *,
    progress: Progress,
    memory: float | None = None,
    layers: Sequence[str] = (),
) -> ComparisonReport:
    """`settings.h` names one hidden state for each of the two files. `layers` are patterns."""
    require_writable(out)
    sources = [open_arrays(path) for path in paths]
    each = [dataclasses.replace(settings, h=(name,)) for name in settings.h]
    headers = [
        {n: s.header(n) for n in own.array_names()} for s, own in zip(sources, each, strict=True)
    ]
    rows = _require_comparable(paths, headers, each)
    mapped = [_layers_in(s, h, layers) for s, h in zip(sources, settings.h, strict=True)]
    _require_room(headers, settings, rows, memory or free_bytes())
    arrays = [{n: s.read(n) for n in named} for s, named in zip(sources, headers, strict=True)]
    for source, own, named in zip(sources, each, arrays, strict=True):
        shape = row_shape_of({name: array.shape for name, array in named.items()}, own)
        if (mask := mask_name(source, own, shape)) in source.names:
            named[mask] = source.read(mask)
    _share_text_codes(arrays, settings)
    files, views, options = [], [], settings.options
    for path, named, own in zip(paths, arrays, each, strict=True):
        with _naming(path):
            files.append(FileRows(Loaded(path, named), own))
    real = np.logical_and(*(np.ones(rows, bool) if f.real is None else f.real for f in files))
    inputs = (named[settings.x].reshape(rows, -1) for named in arrays)
    _require_same_inputs(paths, settings.x, *(without_padding(each, real) for each in inputs))
    for path, file in zip(paths, files, strict=True):
        with _naming(path):
            file.keep(real)
            names = {"x": settings.x, "h": file.settings.h[0], "y": settings.y}
            views.append({role: next(file.view(name, role, rows)) for role, name in names.items()})

    progress("Comparing the two systems")
    with unannounced():
        comparison = compare(
            views[0]["x"],
            *((system["h"], system["y"]) for system in views),
            k=settings.k,
            kernel=[options.kernels[role] for role in "xhy"],
            ridge=settings.ridge,
            method=options.method,
            key=options.seed,
        )
    described = {"sources": [path.resolve().name for path in paths], "rows": files[0].count}
    described |= {
        "x": settings.x,
        "h": list(settings.h),
        "y": settings.y,
        **settings.describe_fit(),
    }
    shown = [
        settings.x,
        *(
            f"{n} in {letter}"
            for letter, h in zip("AB", settings.h, strict=True)
            for n in (h, settings.y)
        ),
    ]
    padding = advice.about_padding(max(file.found_padding for file in files))
    notes = advice.spelled([*comparison.sentences(shown), *padding], command=True)
    report = ComparisonReport(described, comparison, notes, _layer_map(sources, mapped, real))
    write_report(report, out, progress)
    return report


def _layers_in(source: Any, h: str, patterns: Sequence[str]) -> list[str]:
    """The float arrays with the rows of `h` that match, or else differ from it only by numbers."""
    like = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", h))))
    names = [n for n in source.names if any(fnmatchcase(n, p) for p in patterns)]
    rows, found = source.header(h).shape[:-1] or source.header(h).shape, []
    for name in names if patterns else filter(like.fullmatch, source.names):
        header = source.header(name)
        if header.shape[: len(rows)] == rows and jnp.issubdtype(header.dtype, jnp.floating):
            found.append(name)
    if patterns and not found:
        raise ValueError(f"--layers matches no float array with the rows of {h}")
    return sorted(
        found, key=lambda n: [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", n))]
    )


def _layer_map(
    sources: Sequence[Any], names: Sequence[list[str]], real: np.ndarray
) -> LayerMap | None:
    if max(map(len, names)) < 2 or not all(names):
        return None
    rows = np.random.default_rng(0).permutation(np.flatnonzero(real))[:_MAP_ROWS]
    views = [
        [source.read(name).reshape(len(real), -1)[rows].astype(float) for name in own]
        for source, own in zip(sources, names, strict=True)
    ]
    return LayerMap(names[0], names[1], cka_map(*views), len(rows))


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from error


def _require_comparable(
    paths: Sequence[Path], headers: Sequence[Mapping[str, Header]], each: Sequence[Settings]
) -> int:
    """The number of rows."""
    counts = [
        math.prod(row_shape_of({name: header.shape for name, header in named.items()}, own))
        for named, own in zip(headers, each, strict=True)
    ]
    if counts[0] != counts[1]:
        raise ValueError(
            f"{paths[0]} has {counts[0]:,} rows and {paths[1]} has {counts[1]:,}; "
            "to be compared, both systems must be run on the same inputs"
        )
    for name, reason in (
        (each[0].x, "--x must be an input that the two systems share, such as the tokens"),
        (each[0].y, "different output spaces cannot be compared; give --y an output they share"),
    ):
        first, second = (math.prod(named[name].shape) // counts[0] for named in headers)
        if first != second:
            raise ValueError(
                f"{name} has {first} columns in {paths[0]} and {second} in {paths[1]}: {reason}"
            )
    return counts[0]


def _require_same_inputs(
    paths: Sequence[Path], name: str, first: np.ndarray, second: np.ndarray
) -> None:
    """Up to the rounding of the coarser dtype."""
    floats = [view.dtype for view in (first, second) if jnp.issubdtype(view.dtype, jnp.floating)]
    if any(view.dtype.kind in "US" for view in (first, second)):
        same = as_text(first) == as_text(second)
    elif floats:
        first, second = first.astype(np.float64), second.astype(np.float64)
        rounding = max(float(jnp.finfo(dtype).eps) for dtype in floats) * np.abs(first)
        with np.errstate(invalid="ignore"):  # NaN passes here, and is named later
            low, high = np.quantile(first, [0.1, 0.9], axis=0)
            same = ~(np.abs(first - second) > rounding + _SAME_INPUT * (high - low))
    else:
        same = first == second
    if not same.all():
        raise ValueError(
            f"{name} differs between {paths[0]} and {paths[1]}, first in row "
            f"{same.all(1).argmin()}; both systems must be run on the same inputs, in the same "
            "order, and --x must be an input that they share"
        )


def _share_text_codes(arrays: Sequence[dict[str, np.ndarray]], settings: Settings) -> None:
    """Numbered apart, one word could get two numbers."""
    outputs = [named[settings.y] for named in arrays]
    if settings.options.kernels["y"].compares_labels and any(y.dtype.kind in "US" for y in outputs):
        words = np.unique(np.concatenate([as_text(y).ravel() for y in outputs]))
        for named, y in zip(arrays, outputs, strict=True):
            named[settings.y] = np.searchsorted(words, as_text(y))


def _require_room(
    headers: Sequence[Mapping[str, Header]], settings: Settings, rows: int, memory: float
) -> None:
    needed = 3 * sum(header.nbytes for named in headers for header in named.values())
    views = [(headers[0][settings.x], "x", rows)]
    views += [(headers[0][settings.y], "y", count) for count in (rows, 2 * rows)]
    views += [(named[h], "h", rows) for named, h in zip(headers, settings.h, strict=True)]
    for header, role, count in views:
        widths = {role: math.prod(header.shape) // rows}
        plan = make_plan(count, widths, settings.options, needs_factors=True)
        # Each view is held as its features, whitened and not, and one more copy on the way.
        needed += plan.working_bytes(np.dtype("f4")) + 12 * count * plan.views[role].features
    if needed > memory:
        remedy = "use --method nystrom with fewer --landmarks, or bring fewer rows"
        raise too_large(f"comparing {rows:,} rows", needed, memory, remedy)

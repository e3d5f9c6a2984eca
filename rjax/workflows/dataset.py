"""Named arrays of any shape, as aligned and checked rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rjax.kernels.base import BaseKernel
from rjax.kernels.rows import as_view
from rjax.numerics.arguments import compute_dtype
from rjax.routing.problem import checked_view
from rjax.stats.groups import group_codes
from rjax.workflows.covariates import Covariates, assemble_covariates
from rjax.workflows.settings import Settings


class Dataset(NamedTuple):
    """`views` are (N, d) by name. `row_shape` is how the rows lay in the file."""

    views: dict[str, np.ndarray]
    row_shape: tuple[int, ...]
    labels: np.ndarray | None
    labels_are_pieces: bool
    groups: np.ndarray | None
    covariates: Covariates | None = None

    @property
    def group_count(self) -> int:
        return 0 if self.groups is None else int(self.groups.max()) + 1


def row_shape_of(shapes: Mapping[str, tuple[int, ...]], settings: Settings) -> tuple[int, ...]:
    """All axes of H but the last. Every other array must start with them."""
    first = settings.h[0]
    rows = shapes[first][:-1] or shapes[first]
    if not rows or math.prod(rows) < 4:
        raise ValueError(
            f"{first} has shape {shapes[first]}: fitting and testing need 4 rows or more"
        )
    for name, shape in shapes.items():
        one_each = name in (settings.labels, settings.groups)
        fits = shape[: len(rows)] == rows and (not one_each or math.prod(shape[len(rows) :]) == 1)
        if not fits:
            wanted = f"one value for each row, {rows}" if one_each else f"to start with {rows}"
            raise ValueError(
                f"the rows do not match: {name} has shape {shape}, but {first} has "
                f"{shapes[first]}, so {name} needs {wanted}"
            )
    return rows


def assemble(arrays: Mapping[str, np.ndarray], settings: Settings) -> Dataset:
    """Flatten the rows and check every view, so that no layer fails after others have run."""
    shapes = {name: arrays[name].shape for name in settings.array_names()}
    row_shape = row_shape_of(shapes, settings)
    rows = math.prod(row_shape)
    x_kernel, h_kernel, y_kernel = settings.kernels()
    views = {}
    for name, kernel in [
        (settings.x, x_kernel),
        *((h, h_kernel) for h in settings.h),
        (settings.y, y_kernel),
    ]:
        array = arrays[name].reshape(rows, math.prod(shapes[name][len(row_shape) :]))
        require_numbers_or_labels(name, array, kernel)
        if array.dtype.kind in "US":
            array = np.unique(array, return_inverse=True)[1].reshape(array.shape)
        views[name] = np.asarray(as_view(name, array))
        checked_view(name, views[name], kernel, compute_dtype(views[name]))

    groups = None
    if settings.groups is not None:
        groups = np.asarray(group_codes(arrays[settings.groups].reshape(rows), rows)[0])
    elif len(row_shape) > 1:
        groups = np.repeat(np.arange(row_shape[0]), rows // row_shape[0])
    labels = None if settings.labels is None else as_text(arrays[settings.labels].reshape(rows))
    pieces = labels is not None and bool(np.strings.startswith(labels, " ").any())
    covariates = assemble_covariates(arrays, settings.covariates, row_shape)
    return Dataset(views, row_shape, labels, pieces, groups, covariates)


def require_numbers_or_labels(name: str, array: np.ndarray, kernel: BaseKernel) -> None:
    if array.dtype.kind in "US" and not kernel.compares_labels:
        raise ValueError(f"{name} holds text, which only --kernel delta or hamming can compare")


def as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "backslashreplace")
    return labels.astype(np.float32).astype(str) if labels.dtype.kind == "V" else labels.astype(str)

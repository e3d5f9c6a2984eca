"""Named arrays as the covariates of a report."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.numerics.arguments import as_numbers, compute_dtype
from rjax.routing.covariates import MOST_CATEGORIES, checked_covariates

POSITION = "position"


class Covariates(NamedTuple):
    """`kinds` says, by name, how each array was read."""

    columns: np.ndarray
    kinds: dict[str, str]


def assemble_covariates(
    arrays: Mapping[str, np.ndarray], names: Sequence[str], row_shape: tuple[int, ...]
) -> Covariates | None:
    parts, kinds = [], {}
    for name in names:
        table = _by_row(name, arrays.get(name), row_shape)
        if table.dtype.kind not in "US":
            table = _numbers_or_categories(np.asarray(as_numbers(name, table), np.float64))
        columns, _ = checked_covariates(table, len(table), compute_dtype(table), name)
        parts.append(np.asarray(columns))
        kinds[name] = "linear" if table.dtype.kind == "f" else f"{parts[-1].shape[1]} categories"
    return Covariates(np.hstack(parts), kinds) if parts else None


def are_categories(values: Sequence[np.ndarray], rows: int) -> bool:
    """Whole numbers are categories, however they were saved, while each has rows enough.

    `values` are the distinct ones of each column.
    """
    few = sum(map(len, values)) <= min(MOST_CATEGORIES, rows // 4)
    return few and all(np.all((np.abs(v) < 2**53) & (v == v.round())) for v in values)


def require_covariate_shape(
    name: str, shape: tuple[int, ...] | None, row_shape: tuple[int, ...]
) -> None:
    """`shape` is None for the position, where the file has no array of that name."""
    if shape is None and len(row_shape) < 2:
        raise ValueError(f"there is no array {name!r}, and H has no axis of positions")
    if shape is not None and shape[: len(row_shape)] != row_shape and shape != row_shape[:1]:
        raise ValueError(
            f"the rows do not match: {name} has shape {shape}, and needs to start with "
            f"{row_shape}, or to have one value for each sequence"
        )


def _numbers_or_categories(table: np.ndarray) -> np.ndarray:
    values = [np.unique(column) for column in table.reshape(len(table), -1).T]
    return table.astype(np.int64) if are_categories(values, len(table)) else table


def _by_row(name: str, array: np.ndarray | None, row_shape: tuple[int, ...]) -> np.ndarray:
    require_covariate_shape(name, None if array is None else array.shape, row_shape)
    rows = math.prod(row_shape)
    if array is None:
        return np.arange(rows) % row_shape[-1]
    if array.shape[: len(row_shape)] == row_shape:
        return array.reshape(rows, -1)
    return np.repeat(array, rows // len(array))

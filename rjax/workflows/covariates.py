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


def _numbers_or_categories(table: np.ndarray) -> np.ndarray:
    """Whole numbers are categories, however they were saved, while each has rows enough."""
    columns = table.reshape(len(table), -1).T
    few = sum(len(np.unique(c)) for c in columns) <= min(MOST_CATEGORIES, len(table) // 4)
    whole = np.all(np.abs(table) < 2**53) and np.all(table == table.round())
    return table.astype(np.int64) if few and whole else table


def _by_row(name: str, array: np.ndarray | None, row_shape: tuple[int, ...]) -> np.ndarray:
    rows = math.prod(row_shape)
    if array is None:
        if len(row_shape) < 2:
            raise ValueError(f"there is no array {name!r}, and H has no axis of positions")
        return np.arange(rows) % row_shape[-1]
    if array.shape[: len(row_shape)] == row_shape:
        return array.reshape(rows, -1)
    if array.shape == row_shape[:1]:
        return np.repeat(array, rows // len(array))
    raise ValueError(
        f"the rows do not match: {name} has shape {array.shape}, and needs to start with "
        f"{row_shape}, or to have one value for each sequence"
    )

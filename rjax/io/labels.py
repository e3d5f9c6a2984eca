"""A column of a table as a variable: categories or a quantity, for each text or each word."""

import ast
import json
import re
from collections.abc import Sequence

import numpy as np

from rjax.io.table_formats import LIST, folded
from rjax.io.texts import Table

_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}
_FEW_VALUES, _SHOWN = 20, 6
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def as_list(cell: str) -> list | None:
    """Return the list that a cell spells in JSON or as Python prints it, if it does."""
    if not (cell := cell.strip().removeprefix(LIST)).startswith("[") or not cell.endswith("]"):
        return None
    for read in (json.loads, ast.literal_eval):
        try:
            return found if isinstance(found := read(cell), list) else None
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return None


def labels_in(
    table: Table, name: str, rows: Sequence[int]
) -> tuple[np.ma.MaskedArray, list[int] | None]:
    """Return some rows' labels, with the missing ones masked; and if they are lists, their lengths.

    Quantities are floats. Categories are integers, or else text.
    """
    column = table.cells(name, filled=False)
    cells, lines = [column[row].strip() for row in rows], [table.lines[row] for row in rows]
    lists, lengths = list(map(as_list, cells)), None
    if any(each is not None for each in lists):
        for cell, each, line in zip(cells, lists, lines, strict=True):
            if each is None and cell not in _MISSING:
                raise ValueError(
                    f"{name} holds lists, but line {line} of {table.path} has {cell!r:.60}"
                )
        lengths = [len(each or ()) for each in lists]
        cells = [str(entry).strip() for each in lists for entry in each or ()]
        lines = np.repeat(lines, lengths).tolist()
    is_known = np.array([cell not in _MISSING for cell in cells], bool)
    if not is_known.any():
        raise ValueError(f"the column {name!r} of {table.path} has no values")
    known = [
        (folded(c).replace("−", "-"), n)
        for c, n, k in zip(cells, lines, is_known, strict=True)
        if k
    ]
    values = _values(name, known, table)
    return np.ma.masked_array(values[(is_known.cumsum() - 1).clip(0)], ~is_known), lengths


def described(labels: np.ma.MaskedArray) -> str:
    values = labels.compressed()
    if values.dtype.kind == "f":
        kind = f"a quantity, from {values.min():g} to {values.max():g}"
    else:
        classes = np.unique(values)
        shown = ", ".join(str(each)[:30] for each in classes[:_SHOWN]) + ", …" * (
            len(classes) > _SHOWN
        )
        kind = f"{len(classes):,} categories ({shown})"
    missing = np.ma.count_masked(labels)
    return kind + f"; {missing:,} missing, and left out for this variable" * bool(missing)


def _values(name: str, cells: list[tuple[str, int]], table: Table) -> np.ndarray:
    spelled = [{"true": "1", "false": "0"}.get(cell, cell) for cell, _ in cells]
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in spelled]
    if 2 * sum(numeric) <= len(cells):
        return np.array([cell for cell, _ in cells])
    if not all(numeric):
        cell, line = cells[numeric.index(False)]
        raise ValueError(f"{name} holds numbers, but line {line} of {table.path} has {cell!r}")
    numbers = _numbers(name, spelled, [line for _, line in cells], table)
    are_labels = (numbers == numbers.round()).all() and len(set(numbers)) <= _FEW_VALUES
    return numbers.astype(np.int64) if are_labels else numbers


def _numbers(name: str, cells: list[str], lines: list[int], table: Table) -> np.ndarray:
    """The decimal mark is a comma if some cell can be read in no other way."""
    with_comma = [cell for cell in cells if "," in cell]
    as_thousands = [_THOUSANDS[","].fullmatch(cell.partition(".")[0]) for cell in with_comma]
    mark, other = ".," if all(as_thousands) else ",."
    if with_comma and mark == "." and not any("." in c or c.count(",") > 1 for c in cells):
        raise ValueError(
            f"in line {lines[cells.index(with_comma[0])]} of {table.path}, {name} is "
            f"{with_comma[0]}, whose comma may mark decimals or thousands; use a point"
        )
    for line, cell in zip(lines, cells, strict=True):
        whole = cell.partition(mark)[0]
        if cell.count(mark) > 1 or (other in cell and not _THOUSANDS[other].fullmatch(whole)):
            raise ValueError(
                f"in line {line} of {table.path}, {name} is {cell}, which is no number"
            )
    return np.array([float(cell.replace(other, "").replace(mark, ".")) for cell in cells])

"""The rows that score highest and lowest on each mode."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from rjax.report.content import TOP_ROWS, Example, Extremes

CONTEXT_ROWS = 3
_SHOWN = 6
_CONTEXT_CHARACTERS = 18


class Labeling(NamedTuple):
    """How the rows lay in the file, and the text of those with given numbers."""

    row_shape: tuple[int, ...]
    labels: Callable[[np.ndarray], np.ndarray] | None
    labels_are_pieces: bool


def extremes(
    scores: Array | np.ndarray | None, data: Labeling, places: np.ndarray, total: int
) -> list[Extremes]:
    """For each column of scores, which are those of the rows `places` out of `total`.

    A label is shown once, at its most extreme row, with its count.
    """

    def top(column: np.ndarray, direction: int) -> list[Example]:
        order = np.argsort(direction * column, kind="stable")[: min(TOP_ROWS, total // 4)]
        return _examples(column[order], places[order], data)

    return [Extremes(top(column, -1), top(column, 1)) for column in np.asarray(scores).T]


def _examples(scores: np.ndarray, rows: np.ndarray, data: Labeling) -> list[Example]:
    names = rows if data.labels is None else data.labels(rows)
    _, firsts, counts = np.unique(names, return_index=True, return_counts=True)
    examples = []
    for first, count in sorted(zip(firsts, counts, strict=True))[:_SHOWN]:
        row = int(rows[first])
        index = [int(i) for i in np.unravel_index(row, data.row_shape)]
        place = f"row {', '.join(map(str, index))}"
        label = place if data.labels is None else str(names[first])
        context = _context(data, row, index)
        examples.append(Example(label, context, place, float(scores[first]), int(count)))
    return examples


def _context(data: Labeling, row: int, index: list[int]) -> str:
    """The labels just before a row in its sequence."""
    if data.labels is None or len(index) < 2:
        return ""
    before = data.labels(np.arange(row - min(index[-1], CONTEXT_ROWS), row)).tolist()
    # Pieces of running text carry their own spaces; words and ids need some between them.
    text = "".join(before) if data.labels_are_pieces else "".join(f"{label} " for label in before)
    return text if len(text) <= _CONTEXT_CHARACTERS else "…" + text[1 - _CONTEXT_CHARACTERS :]

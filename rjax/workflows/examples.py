"""The rows that score highest and lowest on each mode."""

import numpy as np
from jax import Array

from rjax.report.content import Example, Extremes
from rjax.workflows.dataset import Dataset

_SHOWN = 6
_CANDIDATES = 60
_CONTEXT_ROWS = 3
_CONTEXT_CHARACTERS = 18


def extremes(scores: Array | None, data: Dataset) -> list[Extremes]:
    """For each column of scores. A label is shown once, at its most extreme row."""
    columns = np.asarray(scores).T
    return [Extremes(_top(column, data, -1), _top(column, data, 1)) for column in columns]


def _top(scores: np.ndarray, data: Dataset, direction: int) -> list[Example]:
    found: dict[str, Example] = {}
    for row in np.argsort(direction * scores, kind="stable")[:_CANDIDATES]:
        index = [int(i) for i in np.unravel_index(row, data.row_shape)]
        place = f"row {', '.join(map(str, index))}"
        label = place if data.labels is None else str(data.labels[row])
        found.setdefault(
            label, Example(label, _context(data, row, index), place, float(scores[row]))
        )
        if len(found) == _SHOWN or direction * scores[row] >= 0:
            break
    return list(found.values())


def _context(data: Dataset, row: int, index: list[int]) -> str:
    """The labels just before a row in its sequence."""
    if data.labels is None or len(index) < 2:
        return ""
    before = data.labels[row - min(index[-1], _CONTEXT_ROWS) : row].tolist()
    # Pieces of running text carry their own spaces; words and ids need some between them.
    text = "".join(before) if data.labels_are_pieces else "".join(f"{label} " for label in before)
    return text[-_CONTEXT_CHARACTERS:]

"""The rows that score highest and lowest on each mode."""

import numpy as np
from jax import Array

from rjax.report.content import TOP_ROWS, Example, Extremes
from rjax.workflows.dataset import Dataset

_SHOWN = 6
_CONTEXT_ROWS = 3
_CONTEXT_CHARACTERS = 18


def extremes(scores: Array | None, data: Dataset) -> list[Extremes]:
    """For each column of scores. A label is shown once, at its most extreme row, with its count."""
    columns = np.asarray(scores).T
    return [Extremes(_top(column, data, -1), _top(column, data, 1)) for column in columns]


def _top(scores: np.ndarray, data: Dataset, direction: int) -> list[Example]:
    rows = np.argsort(direction * scores, kind="stable")[: min(TOP_ROWS, len(scores) // 4)]
    names = rows if data.labels is None else data.labels[rows]
    _, firsts, counts = np.unique(names, return_index=True, return_counts=True)
    examples = []
    for first, count in sorted(zip(firsts, counts, strict=True))[:_SHOWN]:
        row = int(rows[first])
        index = [int(i) for i in np.unravel_index(row, data.row_shape)]
        place = f"row {', '.join(map(str, index))}"
        label = place if data.labels is None else str(data.labels[row])
        context = _context(data, row, index)
        examples.append(Example(label, context, place, float(scores[row]), int(count)))
    return examples


def _context(data: Dataset, row: int, index: list[int]) -> str:
    """The labels just before a row in its sequence."""
    if data.labels is None or len(index) < 2:
        return ""
    before = data.labels[row - min(index[-1], _CONTEXT_ROWS) : row].tolist()
    # Pieces of running text carry their own spaces; words and ids need some between them.
    text = "".join(before) if data.labels_are_pieces else "".join(f"{label} " for label in before)
    return text if len(text) <= _CONTEXT_CHARACTERS else "…" + text[1 - _CONTEXT_CHARACTERS :]

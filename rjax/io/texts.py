"""A file of texts as a table: its different rows, or a random sample that fits in memory."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object

from rjax.io.table_formats import LIST, Wanted, blocks_of, folded, has_column, place_of

_EXAMPLES = Path(__file__).parents[1] / "examples"
_FEW_ROWS = 4096
_LONGEST_TOKEN = 64  # characters, on average over a text


class Table(NamedTuple):
    """The wanted columns of the different rows that have a text. `lines` are where those start.

    Attributes:
        names: All the file's columns.
        turns: A random order of the rows, in which to take as many as fit.
        counts: The rows that were left out, by the reason.
    """

    path: Path
    names: list[str]
    columns: dict[str, list[str]]
    lines: list[int]
    turns: list[int]
    counts: dict[str, int]

    def has(self, name: str) -> bool:
        return has_column(self.names, name)

    def cells(self, name: str, *, filled: bool = True) -> list[str]:
        """Return a column, which if `filled` must have no empty cell."""
        place_of(name, self.names, self.path)
        found = self.columns[folded(name)]
        if filled and "" in found:
            raise ValueError(f"{self.path} has no {name} in line {self.lines[found.index('')]}")
        return found


def example_at(name: str) -> Path:
    """Return the path of one of the small tables that come with rjax."""
    files = {path.stem: path for path in sorted(_EXAMPLES.glob("*.csv"))}
    if name not in files:
        raise ValueError(f"there is no example {name!r}; {_EXAMPLES} has {', '.join(files)}")
    return files[name]


def read_texts(path: Path, wanted: Wanted = Wanted()) -> Table:  # noqa: B008
    """A row's turn comes from its content, so repeats meet, and the first turns fit in memory."""
    keys, names = list(dict.fromkeys(map(folded, (*wanted.needed, *wanted.optional)))), []
    kept: list[_Row] = []
    pruned = 0
    end, latest, blank, total = wanted.length * _LONGEST_TOKEN, np.iinfo(np.uint64).max, 0, 0
    for names, block in blocks_of(path, wanted):  # noqa: B007
        rows = block.loc[:, ~block.columns.duplicated()].reindex(columns=keys, fill_value="")
        cells, turns = rows.to_numpy(), _hashes(rows, wanted.seed)
        has_text = np.array([bool(cell) and not cell.isspace() for cell in cells[:, 0]], bool)
        blank += int(np.sum((block.to_numpy()[~has_text] != "").any(1)))
        total += int(has_text.sum())
        lines, chosen = rows.index.tolist(), np.flatnonzero(has_text & (turns <= latest)).tolist()
        kept += (
            _Row(turns[n], lines[n], [_shortened(c, wanted.length) for c in cells[n]])
            for n in chosen
        )
        if wanted.tokens and len(kept) > pruned + max(pruned // 4, _FEW_ROWS):
            kept, is_full = _enough(kept, wanted.tokens + wanted.length, end)
            latest, pruned = kept[-1].turn if is_full else latest, len(kept)
    for name in wanted.needed if names else ():
        place_of(name, names, path)
    if not kept:
        raise ValueError(f"{path} has no texts")
    firsts = {row.turn: row for row in sorted(kept, key=lambda row: -row.line)}
    distinct = sorted(firsts.values(), key=lambda row: row.line)
    counts = {
        "blank": blank,
        "repeated": len(kept) - len(firsts),
        "beyond_tokens": total - len(kept),
    }
    columns = {key: [row.cells[place] for row in distinct] for place, key in enumerate(keys)}
    order = np.argsort(np.array([row.turn for row in distinct], np.uint64)).tolist()
    return Table(path, names, columns, [row.line for row in distinct], order, counts)


class _Row(NamedTuple):
    turn: int
    line: int
    cells: list[str]


def _hashes(rows: pd.DataFrame, seed: int) -> np.ndarray:
    hashes = hash_pandas_object(rows, False, hash_key=f"{seed:016}", categorize=False)  # pyright: ignore[reportCallIssue]
    return hashes.to_numpy()


def _enough(rows: list[_Row], tokens: int, end: int) -> tuple[list[_Row], bool]:
    """Return the first different rows that surely have so many tokens, and whether they do."""
    found: list[_Row] = []
    for row in sorted(rows):
        if tokens >= 0 and not (found and row.turn == found[-1].turn):
            found.append(row)
            tokens -= max(1, min(len(row.cells[0]), end) // _LONGEST_TOKEN)
    return found, tokens < 0


def ends_of(text: str, tokens: int) -> str:
    """Return enough of each end of a text for so many tokens."""
    end = tokens * _LONGEST_TOKEN
    return text if len(text) <= 2 * end else text[:end] + text[-end:]


def _shortened(cell: str, tokens: int) -> str:
    """A list is left whole, so that it can still be read."""
    return cell if cell.startswith((LIST, "[")) and cell.endswith("]") else ends_of(cell, tokens)

"""A file of texts as a table: its different rows, or a random sample that fits in memory."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from rjax.io.table_formats import Wanted, blocks_of, folded, place_of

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
        return folded(name) in map(folded, self.names)

    def cells(self, name: str, *, filled: bool = True) -> list[str]:
        """Return a column, which if `filled` must have no empty cell."""
        place_of(name, self.names, self.path)
        found = self.columns[folded(name)]
        if filled and "" in found:
            raise ValueError(f"{self.path} has no {name} in line {self.lines[found.index('')]}")
        return found


def read_texts(path: Path, wanted: Wanted = Wanted()) -> Table:  # noqa: B008
    """A row's turn comes from its content, so repeats meet, and the first turns fit in memory."""
    keys, names = list(dict.fromkeys(map(folded, (*wanted.needed, *wanted.optional)))), []
    kept, end, counts = [], wanted.length * _LONGEST_TOKEN, {"blank": 0, "rows": 0}
    latest = np.iinfo(np.uint64).max
    for names, block in blocks_of(path, wanted):  # noqa: B007
        rows = block.loc[:, ~block.columns.duplicated()].reindex(columns=keys, fill_value="")
        has_text = rows[keys[0]].str.strip() != ""
        counts["blank"] += int((block[~has_text] != "").any(axis=1).sum())
        counts["rows"] += int(has_text.sum())
        turns = pd.util.hash_pandas_object(
            rows := rows[has_text], False, hash_key=f"{wanted.seed:016}"
        )
        rows = rows.assign(_turn=turns)[turns <= latest]
        if len(rows):
            rows[keys] = rows[keys].map(lambda cell: _ends_of(cell, end))
            kept.append(rows)
        if wanted.tokens and len(kept) > 1:
            rows = pd.concat(kept).sort_values("_turn", kind="stable")
            fewest = (rows[keys[0]].str.len().clip(upper=end) // _LONGEST_TOKEN).clip(lower=1)
            is_beyond = (
                fewest * ~rows["_turn"].duplicated()
            ).cumsum() > wanted.tokens + wanted.length
            latest = rows["_turn"][is_beyond].iloc[0] if is_beyond.any() else latest
            kept = [rows[rows["_turn"] <= latest]]
    for name in wanted.needed if names else ():
        place_of(name, names, path)
    if not kept:
        raise ValueError(f"{path} has no texts")
    every = pd.concat(kept).sort_index()
    rows, total = every[~every["_turn"].duplicated()], counts.pop("rows")
    counts |= {"repeated": len(every) - len(rows), "beyond_tokens": total - len(every)}
    columns, turns = {key: rows[key].tolist() for key in keys}, np.argsort(rows["_turn"].to_numpy())
    return Table(path, names, columns, rows.index.tolist(), turns.tolist(), counts)


def _ends_of(cell: str, end: int) -> str:
    """A list is left whole, so that it can still be read."""
    is_short = len(cell) <= 2 * end or (cell[0] + cell[-1] == "[]")
    return cell if is_short else cell[:end] + cell[-end:]

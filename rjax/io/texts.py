"""Files of texts: a text on each line, or a table with a `text` column and any others."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

TEXT = "text"
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_TITLE_ROWS, _FEW_VALUES = 20, 20
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


class Table(NamedTuple):
    """The rows that have a text. `blank` counts those that have other cells, but none there."""

    path: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    blank: int

    def has(self, name: str) -> bool:
        return _folded(name) in map(_folded, self.names)

    def cells(self, name: str) -> list[str]:
        """A column in which no cell is empty."""
        place = _place_of(name, self.names, self.path)
        found = [row[place] for row in self.rows]
        if "" in found:
            raise ValueError(f"{self.path} has no {name} in line {self.lines[found.index('')]}")
        return found

    def values(self, name: str) -> np.ndarray:
        """A column as floats if it holds quantities, and else as the text of its categories."""
        cells = self.cells(name)
        numeric = [bool(_NUMBER.fullmatch(cell.replace("−", "-"))) for cell in cells]
        if 2 * sum(numeric) <= len(cells):
            return np.array([_folded(cell) for cell in cells])
        if not all(numeric):
            row = numeric.index(False)
            raise ValueError(
                f"{name} holds numbers, but line {self.lines[row]} of {self.path} has "
                + repr(cells[row])
            )
        numbers = self._numbers(name, [cell.replace("−", "-") for cell in cells])
        are_labels = (numbers == numbers.round()).all() and len(set(numbers)) <= _FEW_VALUES
        return numbers.astype(np.int64) if are_labels else numbers

    def _numbers(self, name: str, cells: list[str]) -> np.ndarray:
        """The decimal mark is a comma if some cell can be read in no other way."""
        with_comma = [cell for cell in cells if "," in cell]
        as_thousands = [_THOUSANDS[","].fullmatch(cell.partition(".")[0]) for cell in with_comma]
        mark, other = ".," if all(as_thousands) else ",."
        if with_comma and mark == "." and not any("." in c or c.count(",") > 1 for c in cells):
            raise ValueError(
                f"in line {self.lines[cells.index(with_comma[0])]} of {self.path}, {name} is "
                f"{with_comma[0]}, whose comma may mark decimals or thousands; use a point"
            )
        for line, cell in zip(self.lines, cells, strict=True):
            whole = cell.partition(mark)[0]
            if cell.count(mark) > 1 or (other in cell and not _THOUSANDS[other].fullmatch(whole)):
                raise ValueError(
                    f"in line {line} of {self.path}, {name} is {cell}, which is no number"
                )
        return np.array([float(cell.replace(other, "").replace(mark, ".")) for cell in cells])


def read_texts(path: Path) -> Table:
    readers = {".txt": _lines, ".csv": _delimited, ".tsv": _delimited, ".jsonl": _objects}
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} must be a {', '.join(readers)} file")
    try:
        content = io.TextIOWrapper(io.BytesIO(path.read_bytes()), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not in the encoding UTF-8; save it as that ({error})"
        ) from error
    if "\0" in content:
        raise ValueError(f"{path} holds zero bytes, as UTF-16 does; save it in the encoding UTF-8")
    names, numbered = readers[path.suffix.lower()](content, path)
    place, rows, lines, blank = _place_of(TEXT, names, path), [], [], 0
    for line, row in numbered:
        row = [cell.strip() for cell in row] + [""] * (len(names) - len(row))
        if any(row[len(names) :]):
            raise ValueError(
                f"line {line} of {path} has more cells than the {len(names)} of its header; put "
                "quotes around a text that holds the delimiter"
            )
        if row[place] and (len(names) == 1 or row[: len(names)] != names):  # not the header again
            rows.append(row)
            lines.append(line)
        blank += any(row) and not row[place]
    if not rows:
        raise ValueError(f"{path} has no texts")
    return Table(path, names, rows, lines, blank)


Rows = tuple[list[str], list[tuple[int, list[str]]]]


def _lines(content: str, path: Path) -> Rows:
    return [TEXT], [(number, [line]) for number, line in enumerate(content.split("\n"), 1)]


def _objects(content: str, path: Path) -> Rows:
    found, names = [], {}
    for number, line in enumerate(content.split("\n"), 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} of {path} is not one JSON object ({error})") from error
        if not isinstance(record, dict):
            raise ValueError(f"line {number} of {path} is not a JSON object with a {TEXT!r}")
        names |= {_folded(key): key.strip() for key in record if _folded(key) not in names}
        found.append((number, {_folded(key): value for key, value in record.items()}))

    def cell(value: object) -> str:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)

    return [*names.values()], [(n, [cell(own.get(key)) for key in names]) for n, own in found]


def _delimited(content: str, path: Path) -> Rows:
    """The header is the first row with a cell `text`, under the delimiter that shows it."""
    lines, headers = content.split("\n"), []
    for number, line in enumerate(lines[: _TITLE_ROWS + 1]):
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            start = [line[: csv.field_size_limit()]]  # a longer line is a text, and no header
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            headers.append((TEXT in map(_folded, names), len(names) > 1, -number, names, delimiter))
    # With no such row, the widest one tells which columns there are.
    *_, back, names, delimiter = max(
        headers, key=lambda h: (h[0], h[2]) if h[0] else (0, sum(map(bool, h[3])))
    )
    _place_of(TEXT, names, path)
    body = "\n".join(lines[1 - back :])
    try:
        return names, list(_records(body, 2 - back, delimiter, csv.QUOTE_MINIMAL))
    except ValueError as error:
        if delimiter not in ("\t", _NO_DELIMITER):
            raise ValueError(f"{path} has unbalanced quotes: {error}") from error
        return names, list(_records(body, 2 - back, delimiter, csv.QUOTE_NONE))  # as they are typed


def _records(
    body: str, first: int, delimiter: str, quoting: int
) -> Iterator[tuple[int, list[str]]]:
    options = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": True, "strict": True}
    reader, line, limit = (
        csv.reader(io.StringIO(body), **options),
        first,
        csv.field_size_limit(2**31 - 1),
    )
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"in the row at line {line}, {error}") from error
    finally:
        csv.field_size_limit(limit)


def _place_of(name: str, names: list[str], path: Path) -> int:
    places = [place for place, own in enumerate(names) if _folded(own) == _folded(name)]
    if len(places) != 1:
        listed = ", ".join(repr(own[:40]) for own in names if own) or "none"
        count = f"{len(places)} columns" if places else "no column"
        raise ValueError(f"{path} has {count} {name!r}; its columns are {listed}")
    return places[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()

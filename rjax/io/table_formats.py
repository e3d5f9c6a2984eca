"""The formats of tables, as blocks of rows of text. pandas parses them."""

import csv
import gzip
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TextIO

import numpy as np
import pandas as pd
from bs4.dammit import UnicodeDammit

TEXT = "text"
LIST = "\ufdd3"  # starts a cell that was a list in the file, and not text that looks like one
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_TITLE_ROWS, _SPARE_CELLS, _BLOCK, _HEAD, _LARGEST_JSON = 20, 4, 2048, 2**22, 2**26
# pandas does not say which cells had quotes, so blanks before a delimiter get stand-ins.
_BLANKS, _STAND_INS = " \t\xa0", "\ufdd0\ufdd1\ufdd2"


class Wanted(NamedTuple):
    """What to read.

    Attributes:
        needed, optional: Columns. The first `needed` one holds the texts, and marks the header.
        length: The most tokens of a text, so that a longer cell keeps only its two ends.
        tokens, seed: If not all rows are needed, enough for this many tokens, chosen at random.
    """

    needed: Sequence[str] = (TEXT,)
    optional: Sequence[str] = ()
    length: int = 2**20
    tokens: int | None = None
    seed: int = 0


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


# The names so far, and some rows of text: by their line, with the columns' names folded.
Block = tuple[list[str], pd.DataFrame]


def blocks_of(path: Path, wanted: Wanted) -> Iterator[Block]:
    name = path.name.lower().removesuffix(".gz")
    kind = Path(name).suffix
    if kind not in (kinds := ".txt .csv .tsv .json .jsonl .ndjson .xlsx .parquet".split()):  # noqa: SIM905
        raise ValueError(f"{path} must be a {', '.join(kinds)} file, or one of those with .gz")
    with path.open("rb") as stored:
        file = stored if name == path.name.lower() else gzip.open(stored)  # noqa: SIM115
        try:
            if kind == ".parquet":
                yield from _records(_parquet(file), path, wanted)
            elif kind == ".xlsx":
                yield from _sheet(file, path, wanted)
            else:
                head, text = _decoded(file, path)
                if "json" in kind:
                    yield from _records(_json(head, text, path, wanted), path, wanted)
                else:
                    yield from _delimited(head, text, kind, path, wanted)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not all in one encoding; save it as UTF-8") from error
        except (EOFError, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is cut short, or is no gzip file ({error})") from error


def _decoded(file: IO[bytes] | gzip.GzipFile, path: Path) -> tuple[str, TextIO]:
    """Return the first lines, and all of the file as text."""
    head = file.read(_HEAD)
    if len(head) == _HEAD:
        end = max(head.rfind(b"\n" if b"\n" in head else b" "), 0)
        head = head[: end + end % 2]  # between characters, in UTF-16 too
    found = UnicodeDammit(head or b" ", user_encodings=["utf-8", "windows-1252"])
    if "\0" in (start := found.unicode_markup or ""):
        raise ValueError(f"{path} holds zero bytes, so it is no text; save it as UTF-8")
    file.seek(0)
    text = io.TextIOWrapper(file, found.original_encoding)  # pyright: ignore[reportArgumentType]
    if text.read(1) != "\ufeff":
        text.seek(0)
    return io.StringIO(start, None).read(), text


def _delimited(head: str, text: TextIO, kind: str, path: Path, wanted: Wanted) -> Iterator[Block]:
    lines = head.split("\n")
    candidates = [
        (
            number,
            delimiter,
            next(csv.reader([line[:9999]], delimiter=delimiter, skipinitialspace=True), []),
        )
        for number, line in enumerate(lines[: _TITLE_ROWS + 1])
        for delimiter in _NO_DELIMITER + _DELIMITERS
    ]
    start, delimiter, names = candidates[_header_among([cells for *_, cells in candidates], wanted)]
    is_table = list(wanted.needed) != [TEXT] or (delimiter == "\t" and has_column(names, TEXT))
    if is_list := kind == ".txt" and not is_table:
        start, delimiter, names = 0, _NO_DELIMITER, [TEXT]
    names = [name.strip() for name in names]
    place_of(wanted.needed[0], names, path)
    is_quoted = not is_list and _is_quoted(lines[start:], start, delimiter, path)
    blocks = pd.read_csv(
        _Marked(itertools.islice(text, start, None), delimiter),  # pyright: ignore[reportArgumentType]
        sep=delimiter,
        names=range(len(names) + _SPARE_CELLS),
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        chunksize=_BLOCK,
    )
    line, restored = start + 1, str.maketrans(_STAND_INS, _BLANKS)
    try:
        for block in blocks:
            heights = 1 + np.array(["".join(row).count("\n") for row in block.to_numpy()])
            block.index, line = line + heights.cumsum() - heights, line + heights.sum()
            if any(stand_in in "".join(block.to_numpy().flat) for stand_in in _STAND_INS):
                block = block.map(lambda cell: cell.rstrip(_STAND_INS).translate(restored))
            _require_no_swallowed_rows(block[heights > 1], block, len(names), delimiter, path)
            yield names, _below(block, names, path, 0 if is_list else start + 1)
    except pd.errors.ParserError as error:
        cause = "a quote is never closed" if "EOF" in str(error) else "a row has too many cells"
        raise ValueError(f"in {path}, from line {line} on, {cause} ({error})") from error


class _Marked(io.TextIOBase):
    """Lines in which the blanks that end a cell without quotes can be told from the others."""

    def __init__(self, lines: Iterable[str], delimiter: str) -> None:
        self._lines, blanks = iter(lines), _BLANKS.replace(delimiter, "")
        self._ends = re.compile(f"(?<![{blanks}])[{blanks}]++(?=[{re.escape(delimiter)}\n]|\\Z)")
        self._signs = [blank + end for blank in blanks for end in (delimiter, "\n")]

    def read(self, size: int | None = -1) -> str:
        text, marks = "".join(itertools.islice(self._lines, 64)), str.maketrans(_BLANKS, _STAND_INS)
        if any(sign in text for sign in self._signs) or text[-1:] in _BLANKS:
            return self._ends.sub(lambda blanks: blanks[0].translate(marks), text)
        return text


def _is_quoted(lines: list[str], start: int, delimiter: str, path: Path) -> bool:
    """Return whether quotes enclose cells. With tabs or one column, they may be text."""
    spaced = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    shortened = (spaced.sub('"', line) + "\n" for line in lines if len(line) < 2**16)
    reader, line = csv.reader(shortened, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for _ in reader:
            line = reader.line_num
    except csv.Error as error:
        is_cut = sum(map(len, lines)) > _HEAD // 8 and "end of data" in str(error)
        if is_cut or "field limit" in str(error) or max(map(len, lines)) >= 2**16:
            return True
        if delimiter in ("\t", _NO_DELIMITER):
            return False
        raise ValueError(
            f"{path} has unbalanced quotes: in the row at line {start + line + 1}, {error}"
        ) from error
    return True


def _require_no_swallowed_rows(
    tall: pd.DataFrame, block: pd.DataFrame, width: int, delimiter: str, path: Path
) -> None:
    """A quote that opens one text, and one that ends a later text, make one cell of many rows."""
    known = set(block.to_numpy().flat) - {""} if len(tall) else set()
    for line, cells in zip(tall.index, tall.to_numpy(), strict=True):
        for cell in (cell for cell in cells if "\n" in cell and width > 1):
            first, second, *_ = cell.split("\n", 2)
            edges = first.rpartition(delimiter)[2], second.partition(delimiter)[0]
            has_values = delimiter == "\t" or any(e in known or e.isdigit() for e in edges)
            if has_values and cell.count(delimiter) == cell.count("\n") * (width - 1):
                raise ValueError(
                    f"a quote in line {line} of {path} closes only in line "
                    f"{line + cell.count(chr(10))}, and the lines between look like rows; put "
                    'quotes around such a text, and write "" for each quote within it'
                )


def _sheet(file: IO[bytes] | gzip.GzipFile, path: Path, wanted: Wanted) -> Iterator[Block]:
    """Read the first sheet that has the texts."""
    try:
        sheets = pd.read_excel(
            file, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # a damaged workbook fails in many ways
        raise ValueError(f"{path} is not a readable .xlsx file ({error})") from error
    tables = [sheet.map(_as_text) for sheet in sheets.values()]
    tops = [(t, n, [*row]) for t in tables for n, row in enumerate(t.to_numpy()[: _TITLE_ROWS + 1])]
    if tops:
        table, start, names = tops[_header_among([cells for *_, cells in tops], wanted)]
        names, table.index = [name.strip() for name in names], table.index + 1
        yield names, _below(table.iloc[start:], names, path, start + 1)


def _header_among(rows: Sequence[list[str]], wanted: Wanted) -> int:
    """Return the first row that names the texts. With none, the widest tells what there is."""
    named = [place for place, cells in enumerate(rows) if has_column(cells, wanted.needed[0])]
    whole = [
        place for place in named if all(has_column(rows[place], name) for name in wanted.needed)
    ]
    return next(iter(whole or named), int(np.argmax([sum(map(bool, cells)) for cells in rows])))


def _below(block: pd.DataFrame, names: list[str], path: Path, header: int) -> pd.DataFrame:
    """Name the columns, and drop the line `header`; with several columns, its repeats too."""
    cells = block.to_numpy()
    for line in block.index[(cells[:, len(names) :] != "").any(1)]:
        raise ValueError(
            f"line {line} of {path} has more cells than the {len(names)} of its header; put "
            "quotes around a text that holds the delimiter"
        )
    block = block.iloc[:, : len(names)].set_axis(list(map(folded, names)), axis=1)
    starts = np.flatnonzero([cell.strip() == names[0] for cell in cells[:, 0]]).tolist()
    headers = [
        row for row in starts if [cell.strip() for cell in cells[row, : len(names)]] == names
    ]
    if len(names) == 1:  # a later text may be that word
        headers = [row for row in headers if block.index[row] == header]
    return block.drop(block.index[headers])


def _json(head: str, text: TextIO, path: Path, wanted: Wanted) -> Iterator[tuple[int, object]]:
    """Yield each record with its line, or in one document with its number."""
    first, _, rest = head.lstrip().partition("\n")
    is_lines = first.startswith("{") and first.rstrip().endswith("}") and bool(rest.strip())
    number = 0
    try:
        if is_lines or ".json." not in f"{path.name.lower()}.":
            for number, line in enumerate(text, 1):
                yield number, json.loads(line) if line.strip() else {}
            return
        content = text.read(_LARGEST_JSON if wanted.tokens else -1)
        if text.read(1):
            raise ValueError(f"{path} is too large to sample from; save it as JSON lines")
        found = json.loads(content)
    except json.JSONDecodeError as error:
        where = (
            f"line {number} of {path} is not one JSON object" if number else f"{path} is not JSON"
        )
        raise ValueError(f"{where} ({error})") from error
    if isinstance(found, dict) and has_column(list(found), wanted.needed[0]):  # by column
        found = pd.DataFrame(found, dtype=object).to_dict("records")
    elif isinstance(found, dict):  # under one key, such as "data"
        lists = [each for each in found.values() if isinstance(each, list)]
        found = lists[0] if len(lists) == 1 else [found]
    yield from enumerate(found if isinstance(found, list) else [found], 1)


def _parquet(file: IO[bytes] | gzip.GzipFile) -> Iterator[tuple[int, object]]:
    from pyarrow import parquet

    batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BLOCK)
    return enumerate((record for batch in batches for record in batch.to_pylist()), 1)


def _records(numbered: Iterator[tuple[int, object]], path: Path, wanted: Wanted) -> Iterator[Block]:
    names: dict[str, str] = {}
    keys: dict[str, str] = {}

    def row(line: int, record: object) -> dict[str, str]:
        record = {wanted.needed[0]: record} if isinstance(record, str | list) else record
        if not isinstance(record, dict):
            raise ValueError(f"line {line} of {path} is not an object with a {wanted.needed[0]!r}")
        for name in record:
            if name not in keys:
                names.setdefault(keys.setdefault(name, folded(name)), name.strip())
        found = {keys[name]: _as_text(value) for name, value in record.items()}
        if not (joined := "".join(found.values())).isascii() and re.search(
            "[\ud800-\udfff]", joined
        ):
            raise ValueError(
                f"line {line} of {path} has half of an emoji; mend or remove that line"
            )
        return found

    while rows := {line: row(line, each) for line, each in itertools.islice(numbered, _BLOCK)}:
        block = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
        yield list(names.values()), block.fillna("")


def _as_text(value: object) -> str:
    if isinstance(value, list | dict | bool):
        return LIST * isinstance(value, list) + json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)


def has_column(names: Sequence[str], name: str) -> bool:
    return folded(name) in map(folded, names)


def place_of(name: str, names: list[str], path: Path) -> int:
    places = [place for place, each in enumerate(names) if folded(each) == folded(name)]
    if len(places) != 1:
        listed = ", ".join(repr(each[:40]) for each in names if each) or "none"
        count = f"{len(places)} columns" if places else "no column"
        remedy = "; --text names that of the texts" * (name == TEXT and not places)
        raise ValueError(f"{path} has {count} {name!r}; its columns are {listed}{remedy}")
    return places[0]

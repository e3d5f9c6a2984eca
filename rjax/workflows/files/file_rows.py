"""The named arrays of a file as aligned rows, read a block at a time."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rjax.inputs.batches import CHUNK_ROWS, Arrays, view_name
from rjax.inputs.categories import MOST_CATEGORIES
from rjax.inputs.rows import as_view, require_finite
from rjax.io.arrays import ArraySource, Loaded
from rjax.stats.splits import FEWEST_GROUPS, HeldOutUnits, draw_held_out
from rjax.workflows.files.settings import Settings

POSITION = "position"


class FileRows:
    """It holds a flag for each row or group, and the distinct values of text and categories."""

    def __init__(self, source: ArraySource | Loaded, settings: Settings) -> None:
        self.source, self.settings = source, settings
        shapes = {name: source.header(name).shape for name in settings.array_names()}
        self.row_shape = row_shape_of(shapes, settings)
        self.count = math.prod(self.row_shape)
        self._vocabularies: dict[str, np.ndarray] = {}
        self._categories = {name: self._find_categories(name) for name in settings.covariates}
        self.group_count = self.row_shape[0] if len(self.row_shape) > 1 else 0
        if settings.groups is not None:
            self.group_count = len(self._vocabulary(settings.groups))
        self.shifts = settings.shifts or 0 < self.group_count < FEWEST_GROUPS

    @functools.cached_property
    def split(self) -> HeldOutUnits:
        """That of `validate`, whether or not the arrays are in memory."""
        lengths = None
        if self.group_count > 1:
            lengths = np.zeros(self.group_count, int)
            for groups in self._groups(CHUNK_ROWS):
                np.add.at(lengths, groups, 1)
        return draw_held_out(self.settings.options.seed, self.count, lengths, self.shifts, 0.5)

    @property
    def covariate_kinds(self) -> dict[str, str]:
        return {
            name: "linear" if columns is None else f"{sum(map(len, columns))} categories"
            for name, columns in self._categories.items()
        }

    def batches(
        self, layers: Sequence[str], size: int = CHUNK_ROWS
    ) -> Iterator[tuple[Arrays, np.ndarray]]:
        """All rows in order, with these layers as the views of H; and which are held out."""
        settings = self.settings
        columns = {"x": self.view(settings.x, "x", size), "y": self.view(settings.y, "y", size)}
        columns |= {view_name("h", layer): self.view(layer, "h", size) for layer in layers}
        if self.group_count > 1:
            columns["groups"] = self._groups(size)
        if settings.covariates:
            tables = (self._covariate(name, size) for name in settings.covariates)
            columns["covariates"] = map(np.hstack, zip(*tables, strict=True))
        for places, *blocks in zip(self._places(size), *columns.values(), strict=True):
            batch = dict(zip(columns, blocks, strict=True))
            yield batch, self.split.flags[batch.get("groups", places)]

    def view(self, name: str, role: str, size: int = CHUNK_ROWS) -> Iterator[np.ndarray]:
        for block in self._blocks(name, size):
            if block.dtype.kind not in "US":
                yield np.asarray(as_view(name, block))
            elif self.settings.options.kernels[role].compares_labels:
                yield np.searchsorted(self._vocabulary(name), block)
            else:
                raise ValueError(
                    f"{name} holds text, which only --kernel delta or hamming can compare"
                )

    def labels(self, wanted: np.ndarray) -> np.ndarray | None:
        """The text of the rows with these rising numbers."""
        if self.settings.labels is None:
            return None
        blocks, parts = self.source.blocks(self.settings.labels, self.count, CHUNK_ROWS), []
        for start, block in zip(itertools.count(0, CHUNK_ROWS), blocks):
            first, last = np.searchsorted(wanted, [start, start + len(block)])
            parts.append(block[wanted[first:last] - start, 0])
        return as_text(np.concatenate(parts))

    def _blocks(self, name: str, size: int = CHUNK_ROWS) -> Iterator[np.ndarray]:
        for start, block in zip(
            itertools.count(0, size), self.source.blocks(name, self.count, size)
        ):
            require_finite(name, block, start)
            yield block

    def _places(self, size: int) -> Iterator[np.ndarray]:
        return (np.arange(at, min(at + size, self.count)) for at in range(0, self.count, size))

    def _groups(self, size: int) -> Iterator[np.ndarray]:
        if (name := self.settings.groups) is None:
            return (places // (self.count // self.group_count) for places in self._places(size))
        return (np.searchsorted(self._vocabulary(name), b[:, 0]) for b in self._blocks(name, size))

    def _vocabulary(self, name: str) -> np.ndarray:
        if name not in self._vocabularies:
            self._vocabularies[name] = _distinct(self._blocks(name))
        return self._vocabularies[name]

    def _table(self, name: str, size: int = CHUNK_ROWS) -> Iterator[np.ndarray]:
        """A covariate as it was saved, with a row for each row."""
        if name == POSITION and name not in self.source.names:
            if len(self.row_shape) < 2:
                raise ValueError(f"there is no array {name!r}, and H has no axis of positions")
            return (places[:, None] % self.row_shape[-1] for places in self._places(size))
        shape = self.source.header(name).shape
        if shape[: len(self.row_shape)] == self.row_shape:
            return self._blocks(name, size)
        if shape != self.row_shape[:1]:
            raise ValueError(
                f"the rows do not match: {name} has shape {shape}, and needs to start with "
                f"{self.row_shape}, or to have one value for each sequence"
            )
        require_finite(name, values := self.source.read(name)[:, None])
        return (values[places // (self.count // len(values))] for places in self._places(size))

    def _find_categories(self, name: str) -> list[np.ndarray] | None:
        """The values of each column, or None if the covariate enters linearly.

        Whole numbers are categories, however they were saved, while each has rows enough.
        """
        found: list[np.ndarray] = []
        for block in self._table(name):
            is_text = block.dtype.kind in "US"
            columns = (block if is_text else as_view(name, block).astype(np.float64)).T
            found = [np.union1d(*pair) for pair in zip(found or columns, columns, strict=True)]
            most = min(MOST_CATEGORIES, self.count // (2 if is_text else 4))
            if is_text and sum(map(len, found)) > most:
                raise ValueError(
                    f"{name} has more than {most:,} categories, which is all that "
                    f"{self.count:,} rows allow; bin them"
                )
            if not is_text and (sum(map(len, found)) > most or not all(map(_are_whole, found))):
                return None
        return found

    def _covariate(self, name: str, size: int) -> Iterator[np.ndarray]:
        categories = self._categories[name]
        for block in self._table(name, size):
            if categories is None:
                yield block if block.dtype == np.float32 else block.astype(np.float64)
            else:
                hot = [block[:, [column]] == values for column, values in enumerate(categories)]
                yield np.hstack(hot, dtype=np.float32)


def row_shape_of(shapes: Mapping[str, tuple[int, ...]], settings: Settings) -> tuple[int, ...]:
    """All axes of H but the last. Every other array must start with them."""
    first = settings.h[0]
    rows = shapes[first][:-1] or shapes[first]
    if not rows or math.prod(rows) < 4:
        raise ValueError(
            f"{first} has shape {shapes[first]}: fitting and testing need 4 rows or more"
        )
    for name, shape in shapes.items():
        one_each = name in (settings.labels, settings.groups)
        fits = shape[: len(rows)] == rows and (not one_each or math.prod(shape[len(rows) :]) == 1)
        if not fits:
            wanted = f"one value for each row, {rows}" if one_each else f"to start with {rows}"
            raise ValueError(
                f"the rows do not match: {name} has shape {shape}, but {first} has "
                f"{shapes[first]}, so {name} needs {wanted}"
            )
    return rows


def as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "backslashreplace")
    return labels.astype(np.float32).astype(str) if labels.dtype.kind == "V" else labels.astype(str)


def _are_whole(values: np.ndarray) -> bool:
    return bool(np.all((np.abs(values) < 2**53) & (values == values.round())))


def _distinct(blocks: Iterable[np.ndarray]) -> np.ndarray:
    found, waiting = [], 0
    for block in blocks:
        found.append(np.unique(block))
        waiting += len(found[-1])
        if waiting > max(len(found[0]), CHUNK_ROWS):
            found, waiting = [np.unique(np.concatenate(found))], 0
    return np.unique(np.concatenate(found))

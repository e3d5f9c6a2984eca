"""The rows of a file, a block at a time, split into a part to fit on and a part to test on."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from rjax.io.arrays import ArraySource
from rjax.kernels.base import BaseKernel
from rjax.kernels.rows import as_view
from rjax.routing.covariates import MOST_CATEGORIES
from rjax.routing.streaming.batches import CHUNK_ROWS, Rows, select
from rjax.routing.streaming.reservoir import lots
from rjax.stats.groups import FEWEST_GROUPS
from rjax.workflows.covariates import POSITION, are_categories, require_covariate_shape
from rjax.workflows.dataset import require_numbers_or_labels, row_shape_of
from rjax.workflows.settings import Settings


class FileRows:
    """Holds no array: only the distinct values of groups, of text and of categories."""

    def __init__(self, source: ArraySource, settings: Settings) -> None:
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

    @property
    def covariate_kinds(self) -> dict[str, str]:
        return {
            name: "linear" if columns is None else f"{sum(map(len, columns))} categories"
            for name, columns in self._categories.items()
        }

    def part(self, layer: str, *, held_out: bool) -> Iterator[tuple[np.ndarray, Rows]]:
        """Batches of one half of the rows, each with its rows' numbers in the file."""
        settings = self.settings
        views = zip("xhy", (settings.x, layer, settings.y), settings.kernels(), strict=True)
        columns = {role: self.view(name, kernel) for role, name, kernel in views}
        if self.group_count > 1:
            columns["groups"] = self._groups()
        if settings.covariates:
            columns["covariates"] = map(_side_by_side, *map(self._covariate, settings.covariates))
        for places, *blocks in zip(self._places(), *columns.values(), strict=True):
            rows = dict(zip(columns, blocks, strict=True))
            chosen = self._is_held_out(places, rows.get("groups")) == held_out
            yield places[chosen], select(rows, chosen)

    def view(self, name: str, kernel: BaseKernel) -> Iterator[np.ndarray]:
        for block in self.blocks(name):
            require_numbers_or_labels(name, block, kernel)
            is_text = block.dtype.kind in "US"
            codes = np.searchsorted(self._vocabulary(name), block) if is_text else block
            yield np.asarray(as_view(name, codes))

    def blocks(self, name: str, *, checked: bool = True) -> Iterator[np.ndarray]:
        blocks = self.source.blocks(name, self.count, CHUNK_ROWS)
        for start, block in zip(itertools.count(0, CHUNK_ROWS), blocks):
            if checked:
                _require_finite(name, block, start)
            yield block

    def _places(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, CHUNK_ROWS):
            yield np.arange(start, min(start + CHUNK_ROWS, self.count))

    def _groups(self) -> Iterator[np.ndarray]:
        if (name := self.settings.groups) is None:
            return (places // (self.count // self.group_count) for places in self._places())
        return (np.searchsorted(self._vocabulary(name), b[:, 0]) for b in self.blocks(name))

    def _is_held_out(self, places: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """One of each two neighbouring groups or rows, at random; or the end of a series."""
        if groups is None and self.shifts:
            return places >= self.count - self.count // 2
        pair, member = np.divmod(places if groups is None else groups, 2)
        return lots(pair, np.array([1, self.settings.seed])) % 2 == member

    def _vocabulary(self, name: str) -> np.ndarray:
        if name not in self._vocabularies:
            self._vocabularies[name] = _distinct(self.blocks(name))
        return self._vocabularies[name]

    def _table(self, name: str) -> Iterator[np.ndarray]:
        """A covariate as it was saved, with a row for each row."""
        missing = name == POSITION and name not in self.source.names
        shape = None if missing else self.source.header(name).shape
        require_covariate_shape(name, shape, self.row_shape)
        if shape is None:
            return (places[:, None] % self.row_shape[-1] for places in self._places())
        if shape[: len(self.row_shape)] == self.row_shape:
            return self.blocks(name)
        values = self.source.read(name)[:, None]
        _require_finite(name, values, 0)
        return (values[places // (self.count // len(values))] for places in self._places())

    def _find_categories(self, name: str) -> list[np.ndarray] | None:
        """The values of each column, or None if the covariate enters linearly."""
        found: list[np.ndarray] = []
        for block in self._table(name):
            is_text = block.dtype.kind in "US"
            columns = (block if is_text else as_view(name, block).astype(np.float64)).T
            found = [np.union1d(*pair) for pair in zip(found or columns, columns, strict=True)]
            if not is_text and not are_categories(found, self.count):
                return None
            if sum(map(len, found)) > MOST_CATEGORIES:
                raise ValueError(f"{name} has more than {MOST_CATEGORIES:,} categories; bin them")
        return found

    def _covariate(self, name: str) -> Iterator[np.ndarray]:
        categories = self._categories[name]
        for block in self._table(name):
            if categories is None:
                yield block if block.dtype == np.float32 else block.astype(np.float64)
            else:
                hot = [block[:, [column]] == values for column, values in enumerate(categories)]
                yield np.hstack(hot, dtype=np.float32)


def _side_by_side(*blocks: np.ndarray) -> np.ndarray:
    return np.hstack(blocks)


def _require_finite(name: str, block: np.ndarray, start: int) -> None:
    if block.dtype.kind in "fV" and not (finite := np.isfinite(block).all(1)).all():
        raise ValueError(f"{name} has NaN or infinity in row {start + np.argmin(finite)}")


def _distinct(blocks: Iterable[np.ndarray]) -> np.ndarray:
    found, waiting = [], 0
    for block in blocks:
        found.append(np.unique(block))
        waiting += len(found[-1])
        if waiting > max(len(found[0]), CHUNK_ROWS):
            found, waiting = [np.unique(np.concatenate(found))], 0
    return np.unique(np.concatenate(found))

"""The named arrays of a file as aligned rows, read a block at a time."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.inputs.batches import CHUNK_ROWS, Arrays, view_name
from rjax.inputs.categories import MOST_CATEGORIES
from rjax.inputs.logits import floor_for, unmasked
from rjax.inputs.sequences import checked_mask, padding_signs, real_rows, without_padding
from rjax.inputs.tables import plain
from rjax.inputs.views import as_view, require_finite
from rjax.io.arrays import ArraySource, Loaded
from rjax.numerics.backend import evaluate_now, host
from rjax.numerics.derivatives import is_float
from rjax.numerics.hashing import row_hashes
from rjax.stats.dependence import (
    FIRST_ROWS,
    Dependence,
    ViewSample,
    find_dependence,
    may_repeat,
    settled,
)
from rjax.stats.splits import FEWEST_GROUPS, Design, HeldOutUnits, held_out_units
from rjax.workflows.files.settings import Settings

POSITION, USUAL_MASK, NO_MASK = "position", "attention_mask", "none"


class Block(NamedTuple):
    """Some rows, their places in the file, and which of them are fitted and which are tested."""

    rows: Arrays
    places: np.ndarray
    fitted: np.ndarray
    tested: np.ndarray


class FileRows:
    """It holds a few bytes for each row, and the distinct values of text and categories.

    Attributes:
        size, count: The rows in the file, and those that are not padding.
        real: Which those are; None if all are.
        found_padding: How many rows were taken for padding, with no mask to say so.
    """

    def __init__(self, source: ArraySource | Loaded, settings: Settings) -> None:
        self.source, self.settings = source, settings
        shapes = {name: source.header(name).shape for name in settings.array_names()}
        self.row_shape = row_shape_of(shapes, settings)
        self.size = math.prod(self.row_shape)
        self.roles = {settings.x: "x", settings.y: "y"} | dict.fromkeys(settings.h, "h")
        self._vocabularies: dict[str, np.ndarray] = {}
        self._floors: dict[str, float | None] = {}
        self.mask, self.real, self.found_padding = (
            mask_name(source, settings, self.row_shape),
            None,
            0,
        )
        self.keep(self._guess_real() if self.mask is None else self._read_mask(self.mask))

    def keep(self, real: np.ndarray | None) -> None:
        """Leave out all other rows."""
        self.real = None if real is None or real.all() else real
        self.count = self.size if self.real is None else int(self.real.sum())
        if self.count < 4:
            raise ValueError(f"only {self.count} rows are not padding; fitting and testing need 4")
        self._vocabularies.clear()
        self._categories = {name: self._find_categories(name) for name in self.settings.covariates}
        self._sequences = (
            _distinct(self._raw_groups(CHUNK_ROWS)) if self._has_groups else np.zeros(0)
        )
        self.group_count = len(self._sequences)
        self.shifts = self.settings.shifts or 0 < self.group_count < FEWEST_GROUPS

    @functools.cached_property
    def split(self) -> tuple[HeldOutUnits, Design, tuple[int, int]]:
        """That of `validate`, streamed or not; how to test; and the fitted and the tested rows."""
        lengths = None
        if self.group_count > 1:
            lengths = np.zeros(self.group_count, int)
            for groups in self._groups(CHUNK_ROWS):
                np.add.at(lengths, groups, 1)
        found = (
            Dependence() if self.shifts or self.group_count == self.count else self._dependence()
        )
        units = held_out_units(
            self.settings.options.seed, self.count, lengths, self.shifts, 0.5, found
        )
        counts = self.count - units.rows, units.rows
        if units.used is not None:
            sides = (units.used & ~units.flags, units.used & units.flags)
            fitted, tested = (
                int(side.sum() if lengths is None else lengths[side].sum()) for side in sides
            )
            counts = fitted, tested
        return units, Design.of(self.shifts, found, lengths), counts

    @property
    def covariate_kinds(self) -> dict[str, str]:
        return {
            name: "linear" if columns is None else f"{sum(map(len, columns))} categories"
            for name, columns in self._categories.items()
        }

    def batches(self, layers: Sequence[str], size: int = CHUNK_ROWS) -> Iterator[Block]:
        """The real rows in order, with these layers as the views of H."""
        settings, units, seen = self.settings, self.split[0], 0
        columns = {"x": self.view(settings.x, "x", size), "y": self.view(settings.y, "y", size)}
        columns |= {view_name("h", layer): self.view(layer, "h", size) for layer in layers}
        if self.group_count > 1:
            columns["groups"] = self._groups(size)
        if settings.covariates:
            tables = (self._covariate(name, size) for name in settings.covariates)
            columns["covariates"] = map(np.hstack, zip(*tables, strict=True))
        for places, *blocks in zip(self._places(size), *columns.values(), strict=True):
            batch = dict(zip(columns, blocks, strict=True))
            own, seen = batch.get("groups", slice(seen, seen + len(places))), seen + len(places)
            held_out, used = units.flags[own], True if units.used is None else units.used[own]
            yield Block(batch, places, used & ~held_out, used & held_out)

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
        blocks, parts = self.source.blocks(self.settings.labels, self.size, CHUNK_ROWS), []
        for start, block in zip(itertools.count(0, CHUNK_ROWS), blocks):
            first, last = np.searchsorted(wanted, [start, start + len(block)])
            parts.append(block[wanted[first:last] - start, 0])
        return as_text(np.concatenate(parts))

    @property
    def _has_groups(self) -> bool:
        return self.settings.groups is not None or len(self.row_shape) > 1

    def _read_mask(self, name: str) -> np.ndarray | None:
        if name not in self.source.names:
            return None
        blocks = self.source.blocks(name, self.size, CHUNK_ROWS)
        return np.concatenate([checked_mask(block[:, 0], (len(block),))[0] for block in blocks])

    def _guess_real(self) -> np.ndarray | None:
        """As for arrays that are given without a mask."""
        if not self._has_groups:
            return None
        names = [n for n in self.roles if is_float(next(self.source.blocks(n, self.size, 1)))]
        blocks = zip(*(self.source.blocks(n, self.size, CHUNK_ROWS) for n in names), strict=True)
        signs = [evaluate_now(padding_signs, [plain("", b) for b in own]) for own in blocks]
        if not signs:
            return None
        hashes, missing = map(np.concatenate, zip(*signs, strict=True))
        if hashes.all() and np.diff(hashes).all():  # no blank row and no run, so spare the memory
            return None
        groups = np.concatenate([*self._raw_groups(CHUNK_ROWS)])
        real, found = evaluate_now(
            real_rows, (hashes, missing, np.unique(groups, return_inverse=True)[1])
        )
        self.found_padding = int(found)
        return np.asarray(real)

    def _dependence(self) -> Dependence:
        def hashes(name: str) -> np.ndarray:
            found, seen = np.empty(self.count, np.uint32), 0
            for block in self.view(name, self.roles[name]):
                found[seen : (seen := seen + len(block))] = evaluate_now(row_hashes, block)
            return found

        def head(name: str) -> np.ndarray:
            blocks = self.view(name, self.roles[name])
            rows = next(blocks)
            while len(rows) < min(FIRST_ROWS, self.count):
                rows = np.concatenate([rows, next(blocks)])
            rows = unmasked(rows[:FIRST_ROWS], self._floors.get(name))
            return rows - rows[0] if rows.dtype == np.float64 else rows  # before it is rounded

        # Only if some view has repeats are all hashes held at once.
        first, repeats = {}, False
        for name in self.roles:
            found = hashes(name)
            first[name], repeats = found[:FIRST_ROWS].copy(), repeats | may_repeat(found)
            del found
        if self.group_count and not repeats:
            return Dependence()
        roles = [
            ("x", self.settings.x),
            ("y", self.settings.y),
            *(("h", n) for n in self.settings.h),
        ]
        views = {
            view_name(role, name): ViewSample(
                hashes(name) if repeats else first[name],
                functools.partial(head, name),
                self.settings.options.kernels[role].compares_labels,
            )
            for role, name in roles
        }
        groups = np.concatenate([*self._groups(CHUNK_ROWS)]) if self.group_count else None
        live = np.ones(self.count if repeats else min(self.count, FIRST_ROWS), bool)
        with host():
            found = settled(find_dependence(views, live, groups, self.group_count))
        return found if repeats else found._replace(first=None)

    def _blocks(self, name: str, size: int = CHUNK_ROWS) -> Iterator[np.ndarray]:
        for start, block in zip(
            itertools.count(0, size), self.source.blocks(name, self.size, size)
        ):
            real = None if self.real is None else self.real[start : start + size]
            if self._floors.get(name) is None and name in self.roles:
                self._floors[name] = floor_for(block)
            require_finite(
                name, unmasked(without_padding(block, real), self._floors.get(name)), start
            )
            if real is None or real.any():
                yield block if real is None else block[real]

    def _places(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, self.size, size):
            places = np.arange(start, min(start + size, self.size))
            if len(
                places := places if self.real is None else places[self.real[start : start + size]]
            ):
                yield places

    def _raw_groups(self, size: int) -> Iterator[np.ndarray]:
        if (name := self.settings.groups) is None:
            return (places // (self.size // self.row_shape[0]) for places in self._places(size))
        return (block[:, 0] for block in self._blocks(name, size))

    def _groups(self, size: int) -> Iterator[np.ndarray]:
        return (np.searchsorted(self._sequences, block) for block in self._raw_groups(size))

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
        return (values[places // (self.size // len(values))] for places in self._places(size))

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


def mask_name(
    source: ArraySource | Loaded, settings: Settings, rows: tuple[int, ...]
) -> str | None:
    """The array that marks the real rows: the one that was named, or else the usual one."""
    name = settings.mask or (USUAL_MASK if USUAL_MASK in source.names else None)
    if name is None or (name == NO_MASK and name not in source.names):
        return name
    shape = source.header(name).shape
    if math.prod(shape) == math.prod(rows) and (len(rows) == 1 or shape[0] == rows[0]):
        return name
    if settings.mask is None and len(rows) == 1:  # one row for each sequence, pooled already
        return None
    raise ValueError(
        f"{name} has shape {shape}, but the rows are {rows}; name another --mask, or give "
        f"--mask {NO_MASK}"
    )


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

"""Which positions of each sequence are the rows of a site, and how two sequences' rows pair up."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from rjax.inputs.arguments import as_array
from rjax.numerics.devices import Tensor, beside, library_of, take_rows

At: TypeAlias = Literal["all", "first", "last"] | int | ArrayLike
SeveralAt: TypeAlias = At | Literal["each"] | Mapping[str, At]


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """All the positions that a layer has.

    Attributes:
        mask: (sequences, *positions), True where they are real.
        columns: If padding is moved, the column in a batch of each position.
        is_decoder: Whether they are a decoder's, and not the input's.
    """

    mask: np.ndarray
    columns: np.ndarray | None = None
    is_decoder: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.mask.shape[1:])

    @functools.cached_property
    def whole(self) -> "Positions":
        return Positions.of(self, self.mask.reshape(len(self.mask), -1))

    def at(self, given: At, name: str = "at") -> "Positions":
        """Return the positions that a user chose. Where there is only one, it is always that."""
        at = _checked(given, name)
        if at is None or self.size == 1:
            return self.whole
        real = self.mask.reshape(len(self.mask), -1)
        counts = real.sum(1)
        if at.dtype == bool:
            if at.shape != self.mask.shape:
                raise ValueError(
                    f"booleans for {name} need the shape of the layer's positions, "
                    f"{self.mask.shape}, not {at.shape}"
                )
            chosen = at.reshape(real.shape) & real
        elif at.shape in ((), counts.shape):
            ranks = np.where(at < 0, at + counts, at)
            chosen = real & (real.cumsum(1) - 1 == ranks[:, None])
        else:
            raise ValueError(
                f"{name} needs a number for each of {len(real)} sequences, not {at.shape}"
            )
        for sequence in np.flatnonzero(real.any(1) & ~chosen.any(1)):
            raise ValueError(
                f"{name} picks none of the {counts[sequence]} real positions of sequence {sequence}"
            )
        return Positions.of(self, chosen)

    def each(self) -> dict[str, At]:
        counts = self.whole.counts[self.whole.counts > 0]
        if counts.min() != counts.max():
            raise ValueError(
                f"at='each' needs sequences that line up, but they have {counts.min()} to "
                f"{counts.max()} positions; give numbers, which count from the end if negative"
            )
        return {str(position): position for position in range(counts[0])}


@dataclasses.dataclass(frozen=True, eq=False)
class Positions:
    """Some positions of a grid, moved to the front. Sites that share their rows share one.

    Attributes:
        places: (sequences, rows), where each row is among the user's positions.
        real: Which of those count.
    """

    grid: Grid
    places: np.ndarray
    real: np.ndarray

    @staticmethod
    def of(grid: Grid, chosen: np.ndarray) -> "Positions":
        counts = chosen.sum(1, keepdims=True)
        real = np.arange(max(1, counts.max())) < counts
        if (real == chosen[:, : real.shape[1]]).all():
            return Positions(grid, np.broadcast_to(np.arange(real.shape[1]), real.shape), real)
        return Positions(grid, np.argsort(~chosen, 1, stable=True)[:, : real.shape[1]], real)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return self.real.sum(1)

    @property
    def is_single(self) -> bool:
        return self.real.shape[1] == 1

    def window(self, index: np.ndarray, *, trimmed: bool) -> "Window":
        count = max(1, self.counts[index].max()) if trimmed else None
        places, real, moved = (
            self.places[index, :count],
            self.real[index, :count],
            self.grid.columns,
        )
        columns = places if moved is None else np.take_along_axis(moved[index], places, 1)
        return Window(index, places, np.where(real, columns, 0), real)


@dataclasses.dataclass(frozen=True)
class Window:
    """The `Positions` of one batch. `columns` are where its rows lie in the model's own arrays."""

    index: np.ndarray
    places: np.ndarray
    columns: np.ndarray
    real: np.ndarray

    @property
    def is_leading(self) -> bool:
        """Whether the rows are the first columns, in their order."""
        return bool((self.columns == np.arange(self.real.shape[1]))[self.real].all())

    def picked(self, rows: Tensor) -> Tensor:
        """Take these rows from all of (sequences, positions, width)."""
        return rows[:, : self.real.shape[1]] if self.is_leading else at_columns(rows, self.columns)

    def put(self, new: Tensor, rows: Tensor) -> Tensor:
        """Return all `rows`, with `new` in the place of the real ones of these."""
        sources = np.full(rows.shape[:2], -1)
        sources[self.real.nonzero()[0], self.columns[self.real]] = np.flatnonzero(self.real)
        is_new = beside(sources[..., None] >= 0, rows)
        return library_of(rows).where(is_new, take_rows(beside(new, rows), sources.clip(0)), rows)

    def sources(self, partners: np.ndarray) -> np.ndarray:
        """Return for each row the matching one of its sequence's partner, counted through all.

        Unlike lengths are stretched onto each other, so that their ends match.
        """
        last, width = self.real.sum(1, keepdims=True) - 1, self.real.shape[1]
        share = np.where(last > 0, np.arange(width) / np.maximum(last, 1), 1)
        ranks = np.rint(share * last[partners]).astype(int).clip(0)
        unmoved = np.arange(self.real.size).reshape(self.real.shape)
        return np.where(self.real, partners[:, None] * width + ranks, unmoved)


def at_columns(rows: Tensor, columns: Tensor) -> Tensor:
    """Take (sequences, chosen, width) from (sequences, positions, width)."""
    return take_rows(rows, columns + rows.shape[1] * np.arange(len(rows))[:, None])


def is_word(at: Any, word: str) -> bool:
    return isinstance(at, str) and at == word


def _checked(at: Any, name: str) -> np.ndarray | None:
    """Return `at` as integers or booleans, or None for all positions."""
    if isinstance(at, str | Mapping):
        known = {"all": None, "first": np.array(0), "last": np.array(-1)}
        if isinstance(at, str) and at in known:
            return known[at]
    elif (array := np.asarray(as_array(name, at))).dtype.kind in "iub":
        return array if array.dtype == bool else array.astype(int)
    several = " 'each', or a dict of the others;" * (name == "at")
    raise ValueError(
        f"{name} must be 'all', 'first', 'last', a number, one for each sequence, or booleans by "
        f"position;{several} not {at!r:.60}"
    )

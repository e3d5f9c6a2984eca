"""A symmetric matrix that is only multiplied by, so it need not be in one place, or anywhere."""

import itertools
from collections.abc import Callable
from typing import Self, cast

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from rjax.numerics import backend, memory
from rjax.numerics.backend import xp
from rjax.numerics.batches import map_batches
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import RowSplit, on_shards, placed

_HELD_ON_CPU, _HELD_ON_ACCELERATOR = 8192**2, 32768**2  # entries, on one device
_TRIFLING_BYTES = 2**29  # asking the system would take longer than a round
_BLOCK = 512  # rows


def can_hold(size: int, devices: int = 1) -> bool:
    """Only shapes decide, so that all processes decide alike."""
    is_cpu = jax.default_backend() == "cpu"
    return size**2 <= devices * (_HELD_ON_CPU if is_cpu else _HELD_ON_ACCELERATOR)


def has_room_for(size: int, needed_bytes: int) -> bool:
    """Return whether a step that may not be needed can be provided for. XLA would reserve it."""
    if not backend.on_host():
        return can_hold(size)
    return needed_bytes < _TRIFLING_BYTES or needed_bytes < memory.free_bytes()


@pytree
class LargeMatrix:
    """The matrix `between(rows, rows)`, a block at a time; or with no `between`, `rows` itself.

    Each device of a `split` has its own rows.
    """

    rows: Array
    between: Partial | None = None
    split: RowSplit | None = static(default=None)

    def held_if_it_fits(self) -> Self:
        devices = 1 if self.split is None else self.split.devices
        if not can_hold(len(self.rows), devices):
            return self
        return type(self)(self._made(), None, self.split)

    def times(self, columns: Array) -> Array:
        if backend.on_host():
            return self._times_on_host(columns)
        if self.between is None:
            return self._everywhere(self._by_rows(matmul, columns))

        def remade(rows: Array, between: Partial, others: Array, columns: Array) -> Array:
            return map_batches(lambda part: matmul(between(part, others), columns), rows, _BLOCK)

        return self._everywhere(self._by_rows(remade, self.between, self.rows, columns))

    def whole(self) -> Array:
        return self._everywhere(self._made())

    def _made(self) -> Array:
        if self.between is None:
            return self.rows
        if not backend.on_host():
            return self._by_rows(lambda a, between, b: between(a, b), self.between, self.rows)
        dtype = self.between(self.rows[:1], self.rows[:1]).dtype
        whole = np.empty((len(self.rows),) * 2, dtype)

        def fill(_: int, first: slice, second: slice, block: Array) -> None:
            whole[first, second], whole[second, first] = block, block.T

        self._each_upper_block(fill)
        return xp.asarray(whole)

    def _times_on_host(self, columns: Array) -> Array:
        if self.between is None:  # OpenBLAS is a quarter quicker this way round
            parts = np.array_split(np.asarray(self.rows), backend.workers(), 1)
            return xp.hstack(backend.in_parallel(lambda part: matmul(columns.T, part), parts)).T
        totals = np.zeros((backend.workers(), *columns.shape), columns.dtype)

        def add(lane: int, first: slice, second: slice, block: Array) -> None:
            totals[lane, first] += matmul(block, columns[second])
            if first != second:
                totals[lane, second] += matmul(block.T, columns[first])

        self._each_upper_block(add)
        return xp.asarray(totals.sum(0))

    def _each_upper_block(self, use: Callable[[int, slice, slice, Array], None]) -> None:
        """Each block stays in the cache, and serves its mirror image too. A lane is a thread."""
        between, lanes = cast(Partial, self.between), backend.workers()
        spans = [slice(start, start + _BLOCK) for start in range(0, len(self.rows), _BLOCK)]
        places = list(itertools.combinations_with_replacement(spans, 2))

        def run(lane: int) -> None:
            for first, second in places[lane::lanes]:
                use(lane, first, second, between(self.rows[first], self.rows[second]))

        backend.in_parallel(run, range(lanes))

    def _by_rows(self, function: Callable[..., Array], *shared: object) -> Array:
        return on_shards(
            lambda _, *given: function(*given), self.split, self.rows, *shared, gives_rows=True
        )

    def _everywhere(self, rows: Array) -> Array:
        return rows if self.split is None else placed(rows, self.split.whole())

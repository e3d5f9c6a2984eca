"""A symmetric matrix that is only multiplied by, so it need not be in one place, or anywhere."""

from typing import Self

import jax
from jax import Array
from jax.tree_util import Partial

from rjax.numerics import backend, memory
from rjax.numerics.batches import map_batches
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import Axes, RowSplit, on_shards, placed

_HELD_ON_CPU, _HELD_ON_ACCELERATOR = 8192**2, 32768**2  # entries, on one device
_BLOCK_ROWS = 512


def can_hold(size: int, devices: int = 1) -> bool:
    """Only shapes decide, so that all processes decide alike."""
    is_cpu = jax.default_backend() == "cpu"
    return size**2 <= devices * (_HELD_ON_CPU if is_cpu else _HELD_ON_ACCELERATOR)


def has_room_for(size: int, needed_bytes: int) -> bool:
    """Return whether a step that may not be needed can be provided for. XLA would reserve it."""
    return can_hold(size) or (backend.on_host() and needed_bytes < memory.free_bytes())


@pytree
class LargeMatrix:
    """The matrix `make(rows)`, a block at a time; or with no `make`, `rows` itself.

    Each device of a `split` has its own rows.
    """

    rows: Array
    make: Partial | None = None
    split: RowSplit | None = static(default=None)

    def held_if_it_fits(self) -> Self:
        devices = 1 if self.split is None else self.split.devices
        if not can_hold(len(self.rows), devices):
            return self
        return type(self)(self._made(), None, self.split)

    def times(self, columns: Array) -> Array:
        def of_part(_: Axes, rows: Array, make: Partial | None, columns: Array) -> Array:
            if make is None and backend.on_host() and backend.workers() == 1:
                return matmul(columns.T, rows).T  # OpenBLAS is a quarter quicker this way round
            if make is None:
                each = -(-len(rows) // backend.workers())
                return map_batches(lambda part: matmul(part, columns), rows, each)
            return map_batches(lambda part: matmul(make(part), columns), rows, _BLOCK_ROWS)

        return self._everywhere(
            on_shards(of_part, self.split, self.rows, self.make, columns, gives_rows=True)
        )

    def whole(self) -> Array:
        return self._everywhere(self._made())

    def _made(self) -> Array:
        if self.make is None:
            return self.rows
        return on_shards(
            lambda _, rows, make: make(rows), self.split, self.rows, self.make, gives_rows=True
        )

    def _everywhere(self, rows: Array) -> Array:
        return rows if self.split is None else placed(rows, self.split.whole())

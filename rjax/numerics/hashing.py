"""Finding equal rows by their hashes, on the host, under `jit` and on a mesh."""

import numpy as np
from jax import Array

from rjax.numerics import linalg
from rjax.numerics.backend import compiled, scatter, xp
from rjax.numerics.batches import light_batch_rows, map_batches
from rjax.numerics.derivatives import is_float, stop_gradient
from rjax.numerics.sharding import RowSplit, find_split, gathered, on_shards


def row_hashes(view: Array) -> Array:
    """32 bits for each row of (N, d), whole on every device. NaN and −0 count as 0."""
    return gathered(_row_hashes(stop_gradient(view), find_split(view)))


def joint_hashes(hashes: Array) -> Array:
    """One hash for the last axis of some hashes, in their order."""
    return _hash_words(hashes)


def first_copies(hashes: Array, live: Array) -> Array:
    """For each live entry, the position of the first live one with its hash; else its own."""
    order, places = xp.lexsort((hashes, ~live)), xp.arange(len(hashes), dtype=np.int32)
    ranked = hashes[order]
    is_first = (ranked != xp.roll(ranked, 1)) | ~live[order]
    firsts = order[linalg.running_max(xp.where(is_first, places, 0))]
    return scatter(places, order, firsts.astype(np.int32))


@compiled(1)
def _row_hashes(view: Array, split: RowSplit | None) -> Array:
    def of_batch(rows: Array) -> Array:
        if rows.dtype.itemsize < 4:
            rows = rows.astype(np.float32)
        if is_float(rows):
            rows = xp.where(xp.abs(rows) > 0, rows, 0)
        return _hash_words(rows.reshape(-1).view(np.uint32).reshape(len(rows), -1))

    def of_part(_: tuple, rows: Array) -> Array:
        return map_batches(of_batch, rows, light_batch_rows(rows))

    return on_shards(of_part, split, view, gives_rows=True)


def _hash_words(words: Array) -> Array:
    # The shift brings down the high bits, which a product alone would lose.
    mixed, odd = (
        words ^ (words >> 15),
        np.random.RandomState(0).randint(2**32, size=words.shape[-1], dtype=np.uint32) | 1,
    )
    mixed *= odd
    mixed ^= mixed >> 13
    return mixed.sum(-1, dtype=np.uint32)

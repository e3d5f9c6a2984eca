"""A seeded random sample of a stream, in bounded memory."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from rjax.inputs.arguments import require_concrete, require_count, seed_from
from rjax.inputs.batches import Arrays, Reader, as_given, in_numpy, join, length, select

SAMPLE_ROWS = 8192


def sample(
    batches: Iterable[Any], *, rows: int = SAMPLE_ROWS, key: Array | None = None
) -> dict[str, Any]:
    """Draw rows evenly from one pass over a stream, leaving out those of weight 0.

    The draw does not depend on how the stream is cut into batches.

    Args:
        batches: As for `route_stream`.
        rows: The most rows to keep.
        key: Chooses the rows. None is a fixed key.

    Returns:
        One batch, in the stream's order, for `route_stream(..., sample=)` or `init(**sample)`.

    Example:
        >>> import numpy as np, rjax
        >>> batches = ((np.full(1000, topic),) * 3 for topic in range(4))
        >>> print(np.unique(rjax.stream.sample(batches, rows=100)["h"]))
        [0 1 2 3]
    """
    count, seed = require_count("rows", rows, minimum=2), seed_from(key)
    kept: list[Arrays] = []
    worst = np.iinfo(np.uint64).max
    for start, chunk in Reader(batches).chunks():
        require_concrete("sample", chunk)
        chunk = in_numpy(chunk)
        chunk.pop("groups", None)
        chunk["lot"] = lots(start + np.arange(length(chunk)), seed)
        kept.append(select(chunk, (chunk["lot"] <= worst) & (chunk.get("weights", 1) != 0)))
        if sum(map(length, kept)) >= 2 * count or len(kept) > 256:
            kept = [_lowest(join(kept), count)]
            worst = kept[0]["lot"].max() if length(kept[0]) == count else worst
    if not sum(map(length, kept)):
        raise ValueError("batches has no rows of positive weight")
    return as_given({n: a for n, a in _lowest(join(kept), count).items() if n != "lot"})


def lots(labels: np.ndarray, seed: Array | np.ndarray) -> np.ndarray:
    """A random 64-bit number for each label: the same for the same label and seed."""
    if labels.dtype.kind in "iub":
        state = labels.astype(np.uint64)
    elif labels.dtype.kind == "f":
        state = (labels.astype(np.float64) + 0.0).view(np.uint64)
    else:
        names, codes = np.unique(labels.astype(str), return_inverse=True)
        digests = [hashlib.blake2b(ascii(str(n)).encode(), digest_size=8).digest() for n in names]
        state = np.frombuffer(b"".join(digests), "<u8")[codes]
    high, low = np.asarray(seed).astype(np.uint64)
    return _mix(_mix(state) ^ (high << np.uint64(32) | low))


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64, which is one to one."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state ^ (state >> np.uint64(31))


def _lowest(rows: Arrays, count: int) -> Arrays:
    return select(rows, np.sort(np.argsort(rows["lot"])[:count]))

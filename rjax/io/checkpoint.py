"""A stream's state with its place in the data, and a record of what that data was."""

import dataclasses
from typing import Self

import numpy as np

from rjax.inputs.batches import Arrays, length
from rjax.inputs.reservoir import lots
from rjax.inputs.tables import is_text
from rjax.numerics.linalg import host_matmul
from rjax.numerics.pytree import pytree
from rjax.routing.stream import State

_PROJECTIONS = 4
# Not a hash of the bits: recomputing activations on another machine changes their last digits.
_TOLERANCE, _OFFSET_SHARE = 1e-4, 1e-2


@pytree
class Digest:
    """For each array of some rows: random projections that depend on each row's number, then the
    squared size that they are measured against."""

    rows: int
    sums: dict[str, list[float]]

    @classmethod
    def of(cls, rows: Arrays, start: int = 0) -> Self:
        count = length(rows)
        signs = _signs(start + np.arange(count))
        weights = np.asarray(rows.get("weights", np.ones(count)))[:, None]
        arrays = {name: array for name, array in rows.items() if name != "groups"}
        sums = {}
        for name, array in (arrays | {"weights": weights}).items():
            if is_text(array):
                array = lots(array.ravel(), np.zeros(2, np.uint32)).reshape(array.shape) / 2**64
            numbers = np.nan_to_num(np.asarray(array, np.float64), neginf=0)  # masked logits
            mixed = host_matmul(numbers, _signs(-1 - np.arange(array.shape[1])))
            # An offset counts only for the rounding that it brings.
            size = np.mean(np.var(mixed, 0)) + _OFFSET_SHARE**2 * np.mean(mixed**2)
            sums[name] = [*(mixed * signs).sum(0).tolist(), float(size * count)]
        return cls(count, sums)

    def __add__(self, other: Self) -> Self:
        sums = {n: np.add(a, self.sums.get(n, 0)).tolist() for n, a in other.sums.items()}
        return dataclasses.replace(self, rows=self.rows + other.rows, sums=sums)

    def matches(self, other: Self) -> bool:
        return (self.rows, self.sums.keys()) == (other.rows, other.sums.keys()) and all(
            np.allclose(ours[:-1], other.sums[name][:-1], 0, _TOLERANCE * ours[-1] ** 0.5)
            for name, ours in self.sums.items()
        )


@pytree
class Checkpoint:
    """`state` has had the first `state.rows` rows of a stream.

    The digests are of the `sample` if one was given, of all those rows, and of the last 4,096
    or more.
    """

    state: State
    sample: Digest | None
    seen: Digest
    last: Digest


def _signs(numbers: np.ndarray) -> np.ndarray:
    """Fixed values in [−1, 1), a few for each number. Saved files depend on them."""
    words = lots(numbers, np.zeros(2, np.uint32)).astype("<u8").view("<i2")
    return words.reshape(-1, _PROJECTIONS) / 2**15

"""Views of shape (sequences, positions, width) as rows, and the padding among them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jax import Array

from rjax.inputs.arguments import Valid, as_numbers, require
from rjax.inputs.tables import plain
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, evaluate_now, is_traced, scatter, take, xp
from rjax.numerics.derivatives import is_float
from rjax.numerics.hashing import first_copies, joint_hashes, row_hashes
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import gathered

_LONG_RUN = 4  # of one row, which passes for padding even in a single sequence


@pytree
class Layout:
    """How checked rows came from the user's arrays.

    Attributes:
        mask: For each row as given, flattened, whether it is real.
        found: How many rows were taken for padding, with no mask to say so.
        shape: The axes of the given arrays that are rows.
        count: The checked rows. Padding is dropped where the mask is known, and else has weight 0.
    """

    mask: Array | None
    found: Array | None
    shape: tuple[int, ...] = static()
    count: int = static()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def places(self) -> Any:
        """Where each checked row lies among those given, flattened."""
        if self.count == self.size:
            return np.arange(self.size, dtype=np.int32)
        return evaluate_now(lambda mask: xp.argsort(~mask, stable=True)[: self.count], self.mask)

    def rows_of(self, name: str, data: Any, *, each_sequence: bool = False) -> Any:
        """Another array as one row for each of those given, with harmless values in the padding."""
        array = plain(name, data)
        if len(self.shape) > 1 and array.shape[: len(self.shape)] == self.shape:
            rest = array.shape[len(self.shape) :]
            array = _reshaped(array, (self.size, math.prod(rest)) if rest else (self.size,))
        elif len(self.shape) > 1 and each_sequence and array.shape[:1] == self.shape[:1]:
            array = take(array, np.arange(self.size) // (self.size // self.shape[0]))
        return array if array.shape[:1] != (self.size,) else without_padding(array, self.mask)

    def checked_rows_of(self, name: str, data: Any) -> Any:
        """Another array, aligned with the checked rows. It may already be."""
        array = self.rows_of(name, data)
        is_whole = self.count < self.size and array.shape[:1] == (self.size,)
        return take(array, self.places()) if is_whole else array

    def restore(self, rows: Array) -> Array:
        """Values for the checked rows in the shape that those were given, with 0 for padding."""
        if self.count < self.size:
            rows = scatter(xp.zeros((self.size, *rows.shape[1:]), rows.dtype), self.places(), rows)
        elif self.mask is not None:
            rows = xp.where(xp.reshape(self.mask, (-1,) + (1,) * (rows.ndim - 1)), rows, 0)
        return rows.reshape(*self.shape, *rows.shape[1:])

    def dropping(self) -> Self:
        """With the padding left out, if how much of it there is can be known."""
        if self.mask is None or is_traced(self.mask):
            return self
        count = int(np.count_nonzero(np.asarray(self.mask)))
        return dataclasses.replace(self, count=count, mask=self.mask if count < self.size else None)


def flatten(arrays: Mapping[str, Any], mask: Any = None) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Each view as (N, d), and the axes that were rows: the mask's, or all but the last."""
    first = min(arrays, key=lambda name: arrays[name].ndim if arrays[name].ndim > 2 else math.inf)
    shape = arrays[first].shape[: max(1, arrays[first].ndim - 1)]
    if len(np.shape(mask)) > 1 and len(shape) < 2:
        first, shape = "mask", tuple(np.shape(mask))
    for name, array in arrays.items():
        if not array.ndim or 0 in array.shape[len(shape) :]:
            raise ValueError(f"{name} must have shape (N, d) or (N,), not {array.shape}")
        if len(shape) == 1 and len(array) != shape[0]:
            raise ValueError(f"{name} has {len(array)} rows, but {first} has {shape[0]}")
        if array.shape[: len(shape)] != shape:
            flat = "(N,)" if first == "mask" else "(N, d) or (N,)"
            raise ValueError(
                f"{first} must have shape {flat}, unless every view starts with its sequences and "
                f"positions, {shape}; {name} has shape {array.shape}"
            )
    size = math.prod(shape)
    flat = {n: _reshaped(a, (size, math.prod(a.shape[len(shape) :]))) for n, a in arrays.items()}
    return flat, shape


def layout_of(
    views: Mapping[str, Any], shape: tuple[int, ...], mask: Any, groups: Any = None
) -> tuple[Layout, Valid]:
    """From the mask; or else from the flat `views` themselves, if they come in sequences."""
    size = math.prod(shape)
    if mask is not None:
        real, valid = checked_mask(mask, shape)
        return Layout(real, None, shape, size), valid
    floats = [view for view in views.values() if is_float(view)]
    sequences = np.arange(size) // max(1, math.prod(shape[1:])) if len(shape) > 1 else groups
    if sequences is None or not floats or not size:
        return Layout(None, None, shape, size), True
    hashes, missing = evaluate_now(padding_signs, floats)
    real, found = evaluate_now(real_rows, (hashes, missing, sequences))
    if not is_traced(found) and not found:
        return Layout(None, None, shape, size), True
    return Layout(real, found, shape, size), True


def checked_mask(mask: Any, shape: tuple[int, ...]) -> tuple[Any, Valid]:
    """The flat mask as booleans."""
    array = as_numbers("mask", mask)
    if array.shape != shape:
        raise ValueError(f"mask must have shape {shape}, as the rows do, not {array.shape}")

    def read(array: Array) -> tuple[Array, Array]:
        flat = gathered(array.reshape(-1))
        return flat != 0, xp.all((flat == 0) | (flat == 1))

    real, is_binary = evaluate_now(read, array)
    return real, require(is_binary, "mask must be 1 or True for a real row, and 0 for padding")


def padding_signs(views: list[Array]) -> tuple[Array, Array]:
    """One hash for each row of all float views, and which rows are NaN in some view.

    A row that is 0 or NaN throughout has the hash 0.
    """
    hashes = joint_hashes(xp.stack([row_hashes(view) for view in views], 1))
    return hashes, xp.stack([gathered(xp.isnan(view).all(1)) for view in views]).any(0)


@compiled()
def real_rows(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    """Which rows are not padding, and how many are, from `padding_signs` and each row's sequence.

    Padding is one row in runs at the ends of sequences, which is never found inside one.
    """
    order = xp.argsort(given[2], stable=True)
    hashes, missing, sequences = (xp.asarray(each)[order] for each in given)
    places = xp.arange(len(order), dtype=np.int32)
    starts = xp.append(True, sequences[1:] != sequences[:-1])
    repeats = ~starts & (hashes == xp.roll(hashes, 1))
    first = linalg.running_max(xp.where(repeats, 0, places))
    last = linalg.running_min(xp.where(xp.roll(repeats, -1), len(order), places)[::-1])[::-1]
    leading, trailing = starts[first], xp.roll(starts, -1)[last]
    inside, partial, copy = (
        ~leading & ~trailing,
        leading ^ trailing,
        first_copies(hashes, places >= 0),
    )

    def among_copies(flags: Array) -> Array:
        return scatter(xp.zeros_like(places), copy, flags.astype(np.int32), add=True)[copy]

    blank = (hashes == 0) & (missing | (partial & inside.any()))
    in_runs = (among_copies(partial & repeats) > 0) & (among_copies(~repeats) > 1)
    padding = in_runs | (among_copies(blank | (partial & (last - first + 1 >= _LONG_RUN))) > 0)
    padding &= (among_copies(inside) == 0) | (~inside & missing & (hashes == 0))
    # In a table that is sorted by class, or a series of steps, every row is in a run.
    padding &= 2 * xp.sum(repeats & ~padding) < xp.sum(~padding)
    return scatter(padding, order, ~padding), padding.sum(dtype=np.int32)


def without_padding(array: Any, mask: Any) -> Any:
    """The array with a real row, or on a device with zeros, in the place of each padded one."""
    if mask is None:
        return array
    if isinstance(array, np.ndarray) and not is_traced(mask):
        real = np.asarray(mask)
        places = np.where(real, np.arange(len(real)), real.argmax() if real.any() else 0)
        return array[places] if real.any() else np.zeros_like(array)

    def zeroed(given: tuple[Any, Array]) -> Array:
        real = given[1].reshape((-1,) + (1,) * (array.ndim - 1))
        return xp.where(real, given[0], xp.zeros((), xp.asarray(given[0]).dtype))

    if array.dtype.kind == "U":
        return array
    return zeroed((array, mask)) if is_traced(array) else evaluate_now(zeroed, (array, mask))


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape == shape or is_traced(array) or isinstance(array, np.ndarray):
        return array if array.shape == shape else array.reshape(shape)
    return evaluate_now(lambda whole: whole.reshape(shape), array)

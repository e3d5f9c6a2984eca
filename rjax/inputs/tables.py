"""DataFrames, tensors and text as plain arrays, with the names that new rows must share."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from rjax.inputs.logits import floor_for
from rjax.numerics.backend import stays_in_jax
from rjax.numerics.pytree import pytree, static

_CODES = 2**31 - 1
_LISTED = 8


@pytree
class Names:
    """What a view's entries stand for, which new rows must be read by too.

    Attributes:
        columns: Their names, if it is a table.
        labels: Its words in order, if it is text.
        floor: What masked logits are raised to, if it has any.
    """

    columns: tuple[str, ...] | None = static(default=None)
    labels: tuple[str, ...] | None = static(default=None)
    floor: float | None = static(default=None)


def plain(name: str, data: Any) -> Array | np.ndarray:
    """An array of numbers or of text, in NumPy if it came from the host or is to be used there."""
    if stays_in_jax(data):
        return data
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries; fill them, and leave their rows out by mask=")
    if is_frame(data):
        parts = [plain(f"column {label!r} of {name}", column) for label, column in data.items()]  # pyright: ignore
        if any(map(is_text, parts)):
            parts = [part.astype(str) for part in parts]
        return np.column_stack(parts) if parts else np.zeros((len(data), 0))
    try:
        array = np.asarray(_released(data))
        if array.dtype.kind in "OT":
            array = _from_objects(array.astype(object))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    if array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "backslashreplace")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def is_text(array: Array | np.ndarray) -> bool:
    return array.dtype.kind == "U"


def is_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def columns_of(data: Any) -> tuple[str, ...] | None:
    return (
        None
        if isinstance(data, Array) or not hasattr(data, "columns")
        else (*map(str, data.columns),)
    )


def names_in(tables: Sequence[Any], arrays: Sequence[Array | np.ndarray]) -> Names | None:
    """The names for views that share one kernel. `arrays` are the `tables`, made plain."""
    columns = next(filter(None, map(columns_of, tables)), None)
    texts = [np.ravel(array) for array in arrays if is_text(array)]
    labels = tuple(np.unique(np.concatenate(texts)).tolist()) if texts else None
    floors = [floor for array in arrays if (floor := floor_for(array)) is not None]
    return (
        Names(columns, labels, min(floors, default=None)) if columns or labels or floors else None
    )


def in_order(name: str, data: Any, array: Any, columns: tuple[str, ...] | None) -> Any:
    """The plain `array` of a table, with its columns matched to these by name."""
    own = columns_of(data)
    if own is None or columns is None or own == columns:
        return array
    if sorted(own) != sorted(set(columns)):
        raise ValueError(
            f"{name} has the columns {_listed(own)}, but was fitted with {_listed(columns)}; "
            "pass those, each once, or an array to go by position"
        )
    place = {column: number for number, column in enumerate(own)}
    return array[:, [place[column] for column in columns]]


def coded(name: str, array: Any, labels: tuple[str, ...] | None) -> Any:
    """Text as its place among `labels`. Other text gets a code beyond them, from its hash."""
    if is_text(array) != (labels is not None):
        held, fitted = ("text", "numbers") if is_text(array) else ("numbers", "text")
        raise ValueError(f"{name} holds {held}, but was fitted with {fitted}")
    if labels is None:
        return array
    words, index = np.unique(array, return_inverse=True)
    places, spare = {label: place for place, label in enumerate(labels)}, _CODES - len(labels)
    codes = [places[w] if w in places else len(labels) + _hash(w) % spare for w in words.tolist()]
    return np.asarray(codes, np.int32)[index].reshape(array.shape)


def require_same_order(tables: Mapping[str, Any]) -> None:
    """Rows go by position, which is not what tables with one index in two orders suggest."""
    pandas = sys.modules.get("pandas")
    kinds = () if pandas is None else (pandas.DataFrame, pandas.Series)
    indexes = [(name, data.index) for name, data in tables.items() if isinstance(data, kinds)]
    for name, index in indexes[1:]:
        first, other = indexes[0]
        if len(index) == len(other) and not index.equals(other) and set(index) == set(other):
            raise ValueError(
                f"{name} has the index of {first} in another order; reindex it to match rows by "
                "label, or pass .to_numpy() to go by position"
            )


def _released(data: Any) -> Any:
    """NumPy refuses a PyTorch tensor that is in a graph, on a GPU, or in bfloat16."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(data, torch.Tensor):
        return data
    tensor = data.detach().cpu()
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _from_objects(array: np.ndarray) -> np.ndarray:
    """Text if any entry is text, and otherwise numbers, with NaN for a missing one."""
    pandas = sys.modules.get("pandas")
    missing = pandas.isna(array) if pandas else (array != array) | np.equal(array, np.array(None))
    if not any(isinstance(entry, str) for entry in array.flat):
        return np.array(np.where(missing, np.nan, array).tolist())
    if missing.any():
        raise ValueError(f"its text is missing in row {np.argwhere(missing)[0, 0]}")
    return array.astype(str)


def _hash(word: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(word).encode(), digest_size=8).digest())


def _listed(columns: tuple[str, ...]) -> str:
    return ", ".join(map(repr, columns[:_LISTED])) + ", …" * (len(columns) > _LISTED)

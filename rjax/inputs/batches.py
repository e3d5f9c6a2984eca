"""The batches of a stream: checked for their layout, and cut into chunks of one size."""

import ast
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from rjax.inputs import tables
from rjax.inputs.arguments import as_numbers, namespace
from rjax.inputs.sequences import flatten, layout_of
from rjax.inputs.views import as_view
from rjax.numerics import backend
from rjax.numerics.backend import is_traced
from rjax.numerics.derivatives import nan_unless

# Aligned arrays: the views, and any of "weights", "covariates" and "groups". A view is "x", "h" or
# "y", or one of a dict of them, such as "h['block5']". "gradients" go with each view of h.
Arrays = dict[str, Any]

CHUNK_ROWS = 4096
_FEWEST_ROWS = 128
_BESIDE_VIEWS = ("weights", "covariates", "groups")
_FIELDS = ("x", "h", "y", *_BESIDE_VIEWS, "mask", "gradients")


@dataclasses.dataclass
class Seen:
    """What the batches so far have fixed: the order of each table's columns, and two counts."""

    columns: dict[str, tuple[str, ...] | None] = dataclasses.field(default_factory=dict)
    sequences: int = 0
    padding: Any = 0


def as_batch(batch: Any, seen: Seen | None = None) -> Arrays:
    """Check the shapes of one batch, and bring it to the host unless it `_is_ready`.

    Sequences become groups of rows, and padding rows of weight 0.
    """
    given, seen = _by_name(batch), seen or Seen()
    mask, views = given.pop("mask", None), {}
    for name, data in views_of(given).items():
        columns = seen.columns[name] = seen.columns.get(name) or tables.columns_of(data)
        views[name] = tables.in_order(name, data, tables.plain(name, data), columns)
    for name in filter(holds_gradients, views):
        views[name] = side_by_side(name, views[name], views[_own_layer(name)].shape)
    views, shape = flatten(views, mask)
    layout, valid = layout_of(
        {name: view for name, view in views.items() if not holds_gradients(name)}, shape, mask
    )
    if len(shape) > 1 and "groups" not in given:
        given["groups"] = seen.sequences + np.arange(shape[0])
        seen.sequences += shape[0]
    seen.padding += 0 if layout.found is None else layout.found
    rows = {
        name: layout.rows_of(name, data, each_sequence=True)
        for name, data in (given | views).items()
    }
    groups = rows.pop("groups", None)
    rows |= {name: as_numbers(name, rows[name]) for name in _BESIDE_VIEWS if name in rows}
    if layout.mask is not None and weights_of(rows).shape == (layout.size,):
        real = layout.mask if is_traced(layout.mask) else np.asarray(layout.mask)
        rows["weights"] = nan_unless(valid, weights_of(rows) * real.astype(np.float32))
    if not _is_ready(rows):
        rows = in_numpy(rows)
    rows = {
        name: a if name == "weights" else as_view(name, a, text_ok=True) for name, a in rows.items()
    }
    if groups is not None:
        rows["groups"] = groups if is_traced(groups) else np.asarray(groups)
    for name, array in rows.items():
        if name in ("weights", "groups") and array.shape != (length(rows),):
            raise ValueError(f"{name} must have shape ({length(rows)},), not {array.shape}")
        if len(array) != length(rows):
            raise ValueError(f"{name} has {len(array)} rows, but x has {length(rows)}")
    if "covariates" in rows and rows["covariates"].dtype.kind in "iub":
        raise ValueError(
            "the covariates of a stream must be floats, since its categories are not known in "
            "advance; pass categories one-hot"
        )
    return rows


def views_of(rows: Arrays) -> Arrays:
    return {name: array for name, array in rows.items() if name not in _BESIDE_VIEWS}


def _own_layer(gradients: str) -> str:
    return gradients.replace("gradients", "h", 1)


def holds_gradients(name: str) -> bool:
    """Whether a view of a stream does, as "gradients['block5']" does for "h['block5']"."""
    return name.startswith("gradients")


def side_by_side(name: str, gradients: Any, shape: tuple[int, ...]) -> Any:
    """Gradients for an H of this `shape`, with the several of one row along one axis."""
    array = as_numbers(name, gradients)
    rows, width = (shape[:-1], shape[-1:]) if len(shape) > 1 else (shape, (1,))
    if array.shape in (shape, rows + width):
        return array
    if array.shape[:-2] + array.shape[-1:] != rows + width or not array.shape[-2]:
        several = ", ".join(map(str, (*rows, "r", *width)))
        raise ValueError(
            f"{name} must have the shape of h, {shape}, or ({several}) for r in each row; "
            f"not {array.shape}"
        )
    return array.reshape(*rows, array.shape[-2] * width[0])


def view_name(role: str, label: Any) -> str:
    if not isinstance(label, str | int | np.integer):
        raise ValueError(f"the views of {role} must be named by text or integers, not {label!r}")
    return f"{role}[{str(label) if isinstance(label, str) else int(label)!r}]"


def label_of(name: str) -> str | int:
    """What the user called a view."""
    return ast.literal_eval(name.partition("[")[2][:-1]) if name.endswith("]") else name


def as_given(rows: Arrays) -> dict[str, Any]:
    """The batch with its dicts of views put together again."""
    batch: dict[str, Any] = {}
    for name, array in rows.items():
        holder: Any = batch.setdefault(name.partition("[")[0], {}) if name.endswith("]") else batch
        if holds_gradients(name):
            array = array.reshape(len(array), -1, rows[_own_layer(name)].shape[1])
        holder[label_of(name)] = array
    return batch


def length(rows: Arrays) -> int:
    return len(rows["x"])


def in_numpy(rows: Arrays) -> Arrays:
    return rows if is_traced(rows) else {name: np.asarray(array) for name, array in rows.items()}


def select(rows: Arrays, index: slice | np.ndarray) -> Arrays:
    return {name: array[index] for name, array in rows.items()}


def join(parts: Sequence[Arrays]) -> Arrays:
    """One batch from several, of which those without weights weigh 1 a row."""
    if len(parts) == 1:
        return parts[0]
    if any("weights" in part for part in parts):
        parts = [part | {"weights": weights_of(part)} for part in parts]
    return {name: namespace(parts).concatenate([part[name] for part in parts]) for name in parts[0]}


def weights_of(rows: Arrays) -> Any:
    return rows["weights"] if "weights" in rows else np.ones(length(rows), np.float32)


def pieces(rows: Arrays, size: int | None = None) -> Iterator[tuple[int, int, Arrays]]:
    """Each piece's first row, its number of real rows, and the piece, which has weights.

    For XLA, pieces are padded with weightless rows to `size`, or else to a power of two.
    """
    total, rows = length(rows), rows | {"weights": weights_of(rows)}
    if not backend.compiles_each_shape() or _is_ready(rows):
        yield from [(0, total, rows)] if total else []
        return
    size = size or min(CHUNK_ROWS, max(_FEWEST_ROWS, 1 << (total - 1).bit_length()))
    for start in range(0, total, size):
        places = np.arange(start, start + size)
        piece = select(rows, np.minimum(places, total - 1))
        piece["weights"] = piece["weights"] * (places < total)
        yield start, min(size, total - start), piece


class Reader:
    """Takes any number of rows at a time from a stream, whose first row is number `position`."""

    def __init__(self, batches: Iterable[Any], position: int = 0, seen: Seen | None = None) -> None:
        if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
            raise ValueError(
                f"batches must be an iterable of (x, h, y), not {type(batches).__name__}"
            )
        self.position = position
        self._batches = _checked(batches, seen or Seen())
        self._waiting: list[Arrays] = []

    def take(self, count: int) -> Arrays | None:
        """`count` rows, fewer at the end of the stream, and then None."""
        parts, missing = [], count
        while missing and self._has_more():
            rows = in_numpy(self._waiting.pop())
            if length(rows) > missing:
                self._waiting.append(select(rows, slice(missing, None)))
            # Copied, since the source may write its next batch into the same memory.
            parts.append({name: array[:missing].copy() for name, array in rows.items()})
            missing -= length(parts[-1])
        self.position += count - missing
        return join(parts) if parts else None

    def peek(self, count: int) -> Arrays | None:
        rows = self.take(count)
        if rows is not None:
            self._waiting.append(rows)
            self.position -= length(rows)
        return rows

    def chunks(self) -> Iterator[tuple[int, Arrays]]:
        """The rest of the stream, with the number of each chunk's first row."""
        while self._has_more():
            start = self.position
            if _is_ready(self._waiting[-1]):
                self.position += length(self._waiting[-1])
                yield start, self._waiting.pop()
            else:
                yield start, self.take(CHUNK_ROWS) or {}

    def _has_more(self) -> bool:
        if not self._waiting:
            self._waiting.extend(itertools.islice(self._batches, 1))
        return bool(self._waiting)


def _checked(batches: Iterable[Any], seen: Seen) -> Iterator[Arrays]:
    """The batches that have rows, which must all be laid out like the first."""
    first = None
    for number, batch in enumerate(batches):
        try:
            rows = as_batch(batch, seen)
        except ValueError as error:
            raise ValueError(f"batch {number}: {error}") from error
        if not length(rows):
            continue
        layout = {name: a.shape[1:] for name, a in rows.items() if name != "weights"}
        first = first or layout
        for name in first.keys() ^ layout.keys():
            raise ValueError(f"batch {number}: {name} must be in every batch or in none")
        for name in (name for name in first if layout[name] != first[name]):
            raise ValueError(
                f"batch {number}: {name} has {layout[name][0]} columns, "
                f"but earlier batches have {first[name][0]}"
            )
        yield rows


def _is_ready(rows: Arrays) -> bool:
    """Whether a batch is best left as it is: traced, sharded, or whole chunks on a device."""
    if is_traced(rows):
        return True
    h = next(array for name, array in rows.items() if name[0] == "h")
    if not isinstance(h, Array) or not h.ndim:
        return False
    return len(h.devices()) > 1 or len(h) % CHUNK_ROWS == 0


def _by_name(batch: Any) -> dict[str, Any]:
    if isinstance(batch, tuple | list) and len(batch) in (3, 4):
        batch = dict(zip(_FIELDS, batch, strict=False))
    if not isinstance(batch, Mapping):
        found = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
        raise ValueError(f"a batch is (x, h, y), (x, h, y, weights) or a dict, not {found}")
    given = {name: batch[name] for name in _FIELDS if batch.get(name) is not None}
    is_whole = set("xh") <= given.keys() and given.keys() & {"y", "gradients"}
    if not is_whole or not batch.keys() <= set(_FIELDS):
        raise ValueError(
            "a batch has x, h and y, and may have weights, covariates, groups and a mask, and "
            "gradients beside y or in its place; this one has "
            + ", ".join(str(name) for name in batch if batch[name] is not None)
        )
    flat = {}
    for name, value in given.items():
        if not isinstance(value, Mapping):
            flat[name] = value
        elif name in ("h", "y", "gradients") and value:
            flat |= {view_name(name, label): view for label, view in value.items()}
        else:
            raise ValueError(f"{name} must be an array; only h and y may be dicts of one or more")
    layers = {name for name in flat if name[0] == "h"}
    if "gradients" in given and layers != set(map(_own_layer, filter(holds_gradients, flat))):
        raise ValueError("gradients must be a dict with the keys of h, or like h a single array")
    return flat

"""The ways in which one array lies in files, each of which can be read whole or in order."""

import abc
import contextlib
import functools
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

# Where rows lie scattered, this much is gathered at once, so that each pass over them yields many.
SLAB_BYTES = 2**26
_READ_BYTES, _SKIP_BYTES = 2**24, 2**16
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError)

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class UnusableError(ValueError):
    """A sound file or array that rjax cannot take, for the reason in the message."""


@contextlib.contextmanager
def reading(what: str, otherwise: str = "of another format") -> Iterator[None]:
    """Name `what` in any failure to read it."""
    try:
        yield
    except UnusableError:
        raise
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise type(error)(f"cannot read {what}: {error.strerror}") from error
        raise UnusableError(
            f"cannot read {what}: it is truncated, damaged or {otherwise} ({error})"
        ) from error


class Stored(abc.ABC):
    """An array that has not been read yet."""

    def __init__(self, name: str, file: Path, shape: Sequence[int], dtype: np.dtype) -> None:
        self.what, self.files = f"{name or file.stem} in {file}", [file]
        self.shape, self.dtype, self.size = tuple(shape), dtype, math.prod(shape)

    @abc.abstractmethod
    def pieces(self, count: int) -> Iterator[np.ndarray]:
        """Yield the entries in row order, flat; `count` at a time where the layout allows."""

    def read(self) -> np.ndarray:
        flat, start = np.empty(self.size, self.dtype), 0
        for piece in self.pieces(max(1, _READ_BYTES // max(1, self.dtype.itemsize))):
            flat[start : start + len(piece)] = piece
            start += len(piece)
        return flat.reshape(self.shape)

    def slices(self, count: int) -> Iterator[Any]:
        """Cut the first axis into parts of at most `count` entries, or else single rows."""
        if not self.shape:
            return iter([()])
        rows = self.shape[0]
        step = max(1, count * rows // max(1, self.size))
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


# The arrays of a file by name. Each is looked at only when called, so a bad one spares the others.
Contents = dict[str, Callable[[], Stored]]
UNNAMED = ""  # the name of the array in a file that holds nothing else


class Held(Stored):
    """An array that came into memory when its file was opened."""

    def __init__(self, name: str, file: Path, array: np.ndarray) -> None:
        super().__init__(name, file, array.shape, array.dtype)
        self._array = array

    def pieces(self, count: int) -> Iterator[np.ndarray]:
        return (np.ravel(self._array[rows]) for rows in self.slices(count))


class Raw(Stored):
    """Plain bytes from an offset on. `strides` count entries, and None is row by row.

    They are read and not mapped, since mapped pages count as resident until the map is closed.
    """

    def __init__(
        self,
        name: str,
        file: Path,
        shape: Sequence[int],
        dtype: np.dtype,
        offset: int,
        strides: Sequence[int] | None = None,
        opener: Opener | None = None,
    ) -> None:
        super().__init__(name, file, shape, dtype)
        by_rows = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self._offset, self._strides = offset, by_rows if strides is None else list(strides)
        self._open = opener or functools.partial(file.open, "rb")
        self._in_order = not self.size or all(
            length == 1 or stride == plain
            for length, stride, plain in zip(shape, self._strides, by_rows, strict=True)
        )

    def pieces(self, count: int) -> Iterator[np.ndarray]:
        with reading(self.what), self._open() as stream:
            if self._in_order:
                stream.seek(self._offset)
                for start in range(0, self.size, count):
                    yield self._take(stream, min(count, self.size - start))
                return
            for rows in self.slices(max(count, SLAB_BYTES // self.dtype.itemsize)):
                slab = np.empty((rows.stop - rows.start, *self.shape[1:]), self.dtype)
                self._gather(stream, rows.start * self._strides[0], slab)
                yield slab.ravel()

    def read(self) -> np.ndarray:
        if self._in_order:
            return super().read()
        array = np.empty(self.shape, self.dtype)
        with reading(self.what), self._open() as stream:
            self._gather(stream, 0, array)
        return array

    def _gather(self, stream: IO[bytes], first: int, out: np.ndarray) -> None:
        """Fill `out` from the entry `first` on, in halves until little lies between them."""
        steps, width = list(zip(out.shape, self._strides, strict=True)), self.dtype.itemsize
        span = 1 + sum((length - 1) * stride for length, stride in steps)
        if span == 1 or span * width <= min(_READ_BYTES, out.nbytes + _SKIP_BYTES):
            stream.seek(self._offset + first * width)
            strides = [stride * width for stride in self._strides]
            flat = self._take(stream, span).view(np.uint8)
            out[...] = np.ndarray(out.shape, self.dtype, flat, strides=strides)
            return
        stride, axis = max((stride, axis) for axis, (n, stride) in enumerate(steps) if n > 1)
        half, before = out.shape[axis] // 2, (slice(None),) * axis
        self._gather(stream, first, out[*before, :half])
        self._gather(stream, first + half * stride, out[*before, half:])

    def _take(self, stream: IO[bytes], count: int) -> np.ndarray:
        return np.frombuffer(stream.read(count * self.dtype.itemsize), self.dtype, count)


class Joined(Stored):
    """Arrays joined along their first axis, in a dtype that holds them all."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        for part in parts:
            if not part.shape:
                raise UnusableError(f"{part.what} is a single value, so it has no rows to join")
        self.lengths = [part.shape[0] for part in parts]
        self._parts = [part for part in parts if part.shape[0]] or parts[:1]
        first = self._parts[0]
        for part in self._parts:
            _require_alike(first, part)
        shape, dtypes = (sum(self.lengths), *first.shape[1:]), {p.dtype for p in self._parts}
        super().__init__(UNNAMED, first.files[0], shape, _common_dtype(dtypes))
        self.what, self.files = first.what, [file for part in parts for file in part.files]

    def pieces(self, count: int) -> Iterator[np.ndarray]:
        for part in self._parts:
            for piece in part.pieces(count):
                if (piece.dtype.kind, self.dtype.kind) == ("S", "U"):
                    piece = np.strings.decode(piece, "utf-8", "replace")
                yield piece.astype(self.dtype, copy=False)


def _require_alike(first: Stored, other: Stored) -> None:
    if first.shape[1:] != other.shape[1:]:
        raise UnusableError(
            f"cannot join by rows: {first.what} has shape {first.shape}, but {other.what} has "
            f"{other.shape}. Only the first axis may differ; pad sequences to one length and save "
            "their attention_mask, or flatten them and give --groups"
        )
    if (first.dtype.kind in "US") != (other.dtype.kind in "US"):
        raise UnusableError(
            f"cannot join text and numbers: {first.what} is {first.dtype}, but {other.what} is "
            f"{other.dtype}"
        )


def _common_dtype(dtypes: set[np.dtype]) -> np.dtype:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    # NumPy cannot promote bfloat16 with every other dtype.
    return np.result_type(*(np.float32 if dtype == jnp.bfloat16 else dtype for dtype in dtypes))

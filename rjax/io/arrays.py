"""Named arrays in a .npz file, a .safetensors file or a folder of .npy files."""

import abc
import contextlib
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import jax.numpy  # noqa: F401  (teaches NumPy the name bfloat16, which safetensors asks it for)
import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

_PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".joblib"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, SafetensorError, EOFError, ValueError, RuntimeError)

RawArray = tuple[IO[bytes], np.dtype]


class Header(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class ArraySource(abc.ABC):
    """Headers are read apart from data, so that a job can be refused before anything is loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(str(path)):
            self.names = sorted(self._list())
        if not self.names:
            raise ValueError(f"{path} holds no arrays")

    def header(self, name: str) -> Header:
        if name not in self.names:
            raise ValueError(f"{self.path} has no array {name!r}; it has {', '.join(self.names)}")
        return self._header(name)

    def read(self, name: str) -> np.ndarray:
        self.header(name)
        with self._reading(f"{name} in {self.path}"):
            return self._read(name)

    def blocks(self, name: str, rows: int, size: int) -> Iterator[np.ndarray]:
        """The array as `rows` rows, `size` at a time.

        They are read and not mapped, since mapped pages count as resident until the map is closed.
        """
        width = math.prod(self.header(name).shape) // rows
        with self._at_data(name) as (stream, dtype):
            for start in range(0, rows, size):
                count = min(size, rows - start)
                with self._reading(f"{name} in {self.path}"):
                    data = stream.read(count * width * dtype.itemsize)
                    block = np.frombuffer(data, dtype, count * width).reshape(count, width)
                yield block

    def versions(self, names: Iterable[str | None]) -> list[tuple[str, int, int]]:
        """The path, size and time of change of the files that hold these arrays."""
        files = [self._file(name).resolve() for name in names if name and name in self.names]
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def _file(self, name: str) -> Path:
        return self.path

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(
                f"cannot read {what}: it is truncated, damaged or of another format ({error})"
            ) from error

    @abc.abstractmethod
    def _list(self) -> list[str]: ...

    @abc.abstractmethod
    def _header(self, name: str) -> Header: ...

    @abc.abstractmethod
    def _read(self, name: str) -> np.ndarray: ...

    @abc.abstractmethod
    def _at_data(self, name: str) -> contextlib.AbstractContextManager[RawArray]: ...


class _NpyStreams(ArraySource):
    @abc.abstractmethod
    def _open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    def _header(self, name: str) -> Header:
        with self._reading(f"{name} in {self.path}"), self._open(name) as stream:
            shape, _, dtype = _read_npy_header(stream)
        if dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled Python objects, which rjax never loads; "
                "save it as numbers, or as text with .astype(str)"
            )
        if dtype.kind == "V":
            raise ValueError(
                f"{name} holds records or raw bytes, as NumPy saves bfloat16; "
                "save it as float32, or use .safetensors"
            )
        return Header(shape, dtype.itemsize)

    def _read(self, name: str) -> np.ndarray:
        with self._open(name) as stream:
            return npy.read_array(stream, allow_pickle=False)

    @contextlib.contextmanager
    def _at_data(self, name: str) -> Iterator[RawArray]:
        with self._open(name) as stream:
            shape, by_columns, dtype = _read_npy_header(stream)
            if by_columns and sum(size > 1 for size in shape) > 1:
                raise ValueError(
                    f"{name} is saved column by column, so its rows cannot be streamed; "
                    "save numpy.ascontiguousarray of it"
                )
            yield stream, dtype


class _Npz(_NpyStreams):
    def _list(self) -> list[str]:
        with zipfile.ZipFile(self.path) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as stream:
            yield stream


class _Folder(_NpyStreams):
    def _list(self) -> list[str]:
        return [file.stem for file in self.path.glob("[!.]*.npy")]

    def _open(self, name: str) -> IO[bytes]:
        return self._file(name).open("rb")

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.npy"


class _Safetensors(ArraySource):
    def _list(self) -> list[str]:
        with safe_open(self.path, "numpy") as file:
            return list(file.keys())

    def _header(self, name: str) -> Header:
        with safe_open(self.path, "numpy") as file:
            tensor = file.get_slice(name)
            kind, shape = tensor.get_dtype(), tuple(tensor.get_shape())
        bits = "8" if kind == "BOOL" else kind.lstrip("BFIU")
        if bits not in ("8", "16", "32", "64"):
            raise ValueError(f"{name} has the dtype {kind}, which rjax cannot read; save it as F32")
        return Header(shape, int(bits) // 8)

    def _read(self, name: str) -> np.ndarray:
        with safe_open(self.path, "numpy") as file:
            return file.get_tensor(name)

    @contextlib.contextmanager
    def _at_data(self, name: str) -> Iterator[RawArray]:
        with self.path.open("rb") as stream:
            entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[name]
            stream.seek(entry["data_offsets"][0], os.SEEK_CUR)
            kind, size = entry["dtype"], self._header(name).itemsize
            yield stream, np.dtype("bfloat16" if kind == "BF16" else f"<{kind[0].lower()}{size}")


class Loaded:
    """Arrays in memory, read as those of a file are."""

    def __init__(self, path: Path, arrays: Mapping[str, np.ndarray]) -> None:
        self.path, self.names, self.read = path, sorted(arrays), arrays.__getitem__

    def header(self, name: str) -> Header:
        return Header(self.read(name).shape, self.read(name).itemsize)

    def blocks(self, name: str, rows: int, size: int) -> Iterator[np.ndarray]:
        array = self.read(name).reshape(rows, self.read(name).size // rows)
        return (array[start : start + size] for start in range(0, rows, size))


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    short = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)


def open_arrays(path: Path) -> ArraySource:
    if path.is_dir():
        return _Folder(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    suffix = path.suffix.lower()
    if suffix in _PICKLE_SUFFIXES:
        raise ValueError(
            f"{path} is a pickle, which can run code and which rjax never loads; "
            "save the arrays with numpy.savez or safetensors"
        )
    if suffix not in (".npz", ".safetensors"):
        raise ValueError(
            f"{path} is not a .npz file, a .safetensors file or a folder of .npy files"
        )
    return _Npz(path) if suffix == ".npz" else _Safetensors(path)

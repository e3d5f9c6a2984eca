"""Named arrays in a .npz file, a .safetensors file or a folder of .npy files."""

import abc
import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import jax.numpy  # noqa: F401  (teaches NumPy the name bfloat16, which safetensors asks it for)
import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

_PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".joblib"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, SafetensorError, EOFError, ValueError, RuntimeError)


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


class _NpyStreams(ArraySource):
    @abc.abstractmethod
    def _open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    def _header(self, name: str) -> Header:
        with self._reading(f"{name} in {self.path}"), self._open(name) as stream:
            short = npy.read_magic(stream) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(
                stream
            )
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
        return (self.path / f"{name}.npy").open("rb")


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

"""Named arrays in a file or a folder, whatever its format, read whole or a block at a time."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rjax.inputs.paths import as_path, version_of
from rjax.io.folders import folder_contents
from rjax.io.hdf5_files import hdf5_contents
from rjax.io.layouts import UNNAMED, Contents, Stored, reading
from rjax.io.numpy_files import npy_contents, npz_contents
from rjax.io.safetensors_files import safetensors_contents
from rjax.io.torch_files import torch_contents

_FORMATS = {
    ".npy": npy_contents,
    ".npz": npz_contents,
    ".safetensors": safetensors_contents,
    **dict.fromkeys((".pt", ".pth"), torch_contents),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), hdf5_contents),
}
_PICKLE_SUFFIXES = {".bin", ".ckpt", ".pkl", ".pickle", ".joblib"}
_MOST_NAMES_SHOWN = 100


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ArraySource:
    """Headers are read apart from data, so that a job can be refused before anything is loaded."""

    def __init__(self, path: Path, contents: Contents) -> None:
        if not contents:
            raise ValueError(f"{path} holds no arrays")
        self.path, self.names = path, sorted(contents)
        self._contents, self._found = contents, dict[str, Stored]()

    def header(self, name: str) -> Header:
        return Header(self._stored(name).shape, self._stored(name).dtype)

    def read(self, name: str) -> np.ndarray:
        return self._stored(name).read()

    def blocks(self, name: str, rows: int, size: int) -> Iterator[np.ndarray]:
        """The array as `rows` rows, `size` at a time."""
        stored = self._stored(name)
        width, rest = stored.size // rows, np.empty(0, stored.dtype)
        pieces = stored.pieces(size * width)
        for start in range(0, rows, size):
            count = min(size, rows - start)
            parts, lacking = [], count * width
            while lacking > len(rest):
                parts += [rest] if len(rest) else []
                lacking, rest = lacking - len(rest), next(pieces)
            parts, rest = [*parts, rest[:lacking]], rest[lacking:]
            block = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=stored.dtype)
            yield block.reshape(count, width)

    def versions(self, names: Iterable[str | None]) -> list[tuple[str, int, int]]:
        """The path, size and time of change of the files that hold these arrays."""
        held = (self._stored(name) for name in names if name and name in self.names)
        return [version_of(file) for stored in held for file in dict.fromkeys(stored.files)]

    def _stored(self, name: str) -> Stored:
        if name not in self._contents:
            raise ValueError(f"{self.path} has no array {name!r}; {self._instead_of(name)}")
        if name not in self._found:
            self._found[name] = self._contents[name]()
        return self._found[name]

    def _instead_of(self, name: str) -> str:
        if inner := [other for other in self.names if other.startswith(f"{name}/")]:
            return (
                f"that is a group or list of {len(inner):,}, so name one, such as {inner[0]}, or "
                "join them before saving"
            )
        shown = self.names[:_MOST_NAMES_SHOWN] + ["…"] * (len(self.names) > _MOST_NAMES_SHOWN)
        files = _files(self.path) if self.path.is_dir() else []
        mixed = 0 < sum(map(_is_npy, files)) < len(files)
        return f"it has {', '.join(shown)}" + "; beside .npy files, no others are read" * mixed


class Loaded:
    """Arrays in memory, read as those of a file are."""

    def __init__(self, path: Path, arrays: Mapping[str, np.ndarray]) -> None:
        self.path, self.names, self.read = path, sorted(arrays), arrays.__getitem__

    def header(self, name: str) -> Header:
        return Header(self.read(name).shape, self.read(name).dtype)

    def blocks(self, name: str, rows: int, size: int) -> Iterator[np.ndarray]:
        array = self.read(name).reshape(rows, self.read(name).size // rows)
        return (array[start : start + size] for start in range(0, rows, size))


def open_arrays(path: str | os.PathLike[str]) -> ArraySource:
    path = as_path(path)
    if path.is_dir():
        contents = _folder(path) or _folder_of_folders(path)
        return ArraySource(path, {name: a for name, a in contents.items() if name != UNNAMED})
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise ValueError(
            f"{path} is a pickle, which can run code and which rjax never loads; "
            "save the arrays with numpy.savez or safetensors, or with torch.save as a .pt file"
        )
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path} is not a .npz, .safetensors, .pt, .h5 or .npy file, nor a folder")
    return ArraySource(path, {name or path.stem: array for name, array in _file(path).items()})


def _file(path: Path) -> Contents:
    with reading(str(path)):
        return _FORMATS[path.suffix.lower()](path)


def _folder(path: Path) -> Contents:
    # Beside .npy files there may be anything, such as the weights of the model.
    files = _files(path)
    return folder_contents(path, {f: _file(f) for f in list(filter(_is_npy, files)) or files})


def _folder_of_folders(path: Path) -> Contents:
    members = {folder: _folder(folder) for folder in _visible(path) if folder.is_dir()}
    return folder_contents(path, {folder: found for folder, found in members.items() if found})


def _files(folder: Path) -> list[Path]:
    return [file for file in _visible(folder) if file.suffix.lower() in _FORMATS]


def _is_npy(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def _visible(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))

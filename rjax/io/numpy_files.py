"""The arrays of .npy and .npz files."""

import contextlib
import functools
import math
import shutil
import tempfile
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from rjax.inputs.paths import size_of
from rjax.io.layouts import UNNAMED, Contents, Joined, Opener, Raw, Stored, UnusableError, reading


def npy_contents(path: Path) -> Contents:
    opener = functools.partial(path.open, "rb")
    return {UNNAMED: lambda: _array(path.stem, path, size_of(path), opener, opener)}


def npz_contents(path: Path) -> Contents:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    contents: Contents = {}
    for member in members:
        name = member.filename.removesuffix(".npy")
        openers = (functools.partial(way, path, member.filename) for way in (_member, _unpacked))
        contents[name] = functools.partial(_array, name, path, member.file_size, *openers)
    return contents


@contextlib.contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive, archive.open(name) as stream:
        stream.read(1)  # buffers the header: a seek beyond the buffer can turn the checksum off
        yield stream


@contextlib.contextmanager
def _unpacked(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Open a temporary copy of a member, in which a seek need not unpack it from the start."""
    with _member(path, name) as stream, tempfile.TemporaryFile() as copy:
        stream.seek(0)
        shutil.copyfileobj(stream, copy)
        yield copy


def _array(name: str, path: Path, size: int, in_order: Opener, seekable: Opener) -> Stored:
    """Join all that `numpy.save` wrote to one file, of which `numpy.load` gives only the first."""
    parts, end, what = [], 0, f"{name} in {path}"
    with reading(what), in_order() as stream:
        while not parts or end < size:
            stream.seek(end)
            if parts and stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                raise UnusableError(
                    f"{what} has {size - end:,} bytes more than its header tells of, as if rows "
                    "were appended without one; save the whole array again"
                )
            stream.seek(end)
            shape, by_columns, dtype = _header(name, stream)
            layout = ([math.prod(shape[:axis]) for axis in range(len(shape))], seekable)
            layout = layout if by_columns else (None, in_order)
            parts.append(Raw(name, path, shape, dtype, stream.tell(), *layout))
            end = stream.tell() + parts[-1].size * dtype.itemsize
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    vectors = len(first.shape) == 1 and first.size > 1 and first.dtype.kind == "f"
    if vectors and all(part.shape == first.shape for part in parts):
        raise UnusableError(
            f"{what} holds {len(parts):,} appended vectors of {first.size:,} numbers, which may be "
            "a row each or a batch each; save them with two axes"
        )
    for number, part in enumerate(parts, 1):
        part.what = f"appended array {number} of {what}"
    return Joined(parts)


def _header(name: str, stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = (
        npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    )
    try:
        shape, by_columns, dtype = read(stream)
    except (tokenize.TokenError, SyntaxError, TypeError) as error:
        raise ValueError("its header cannot be parsed") from error
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    if dtype.hasobject:
        raise UnusableError(
            f"{name} holds pickled Python objects, which rjax never loads; "
            "save it as numbers, or as text with .astype(str)"
        )
    if dtype.kind == "V":
        raise UnusableError(
            f"{name} holds records or raw bytes, as NumPy saves bfloat16; "
            "save it as float32, or use .safetensors"
        )
    return shape, by_columns, dtype

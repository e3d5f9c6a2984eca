"""The tensors and lists of a .pt file, named by their keys and positions, as in `hidden/3`."""

import contextlib
import functools
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from rjax.io.layouts import UNNAMED, Contents, Held, Raw, Stored, UnusableError

_OLDEST = "2.10"  # before it, a crafted file could run code in spite of `weights_only`
_KINDS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64"
_DTYPES = {f"torch.{kind}": jnp.dtype(kind) for kind in _KINDS.split()}
_SCALARS = (str, bytes, int, float)


def torch_contents(path: Path) -> Contents:
    with path.open("rb") as stream:
        leaves = _located(path, stream) or _leaves(path, stream, "cpu")
    return {name: functools.partial(_array, name, path, leaf) for name, leaf in leaves.items()}


def _located(path: Path, stream: IO[bytes]) -> dict[str, Any] | None:
    """Load the tensors without their data, if each can be read later from its place in the file.

    That is not so for PyTorch's older format, a file that was packed again, or sparse tensors.
    """
    if not (records := _plain_records(stream)):
        return None
    with contextlib.suppress(RuntimeError):  # not every kind of tensor can do without data
        leaves = _leaves(path, stream, "meta")
        if all(_place(leaf) in records for leaf in leaves.values() if _is_tensor(leaf)):
            return leaves
    return None


def _plain_records(stream: IO[bytes]) -> set[tuple[int, int]]:
    """Return the offset and size of each record that holds its numbers as they are in memory."""
    if not zipfile.is_zipfile(stream):
        return set()
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        if any(m.filename.endswith("/byteorder") and archive.read(m) != b"little" for m in members):
            return set()
    records = set()
    for member in members:
        if member.compress_type == zipfile.ZIP_STORED:
            stream.seek(member.header_offset + 26)  # the lengths of the two fields before the data
            start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            records.add((start, member.file_size))
    return records


def _place(tensor: Any) -> tuple[int | None, int] | None:
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_neg():
        return None
    storage = tensor.untyped_storage()
    return storage._checkpoint_offset, storage.nbytes()  # as PyTorch's notes on serialization say


def _leaves(path: Path, stream: IO[bytes], device: str) -> dict[str, Any]:
    torch = _torch(path)
    stream.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # about pickle protocols and TorchScript
            loaded = torch.load(stream, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise UnusableError(
            f"{path} is a pickle {f'that needs {found[1]}' if found else 'of another kind'}, and "
            "loading it could run code; save only tensors, numbers and strings, in plain dicts and "
            "lists, with torch.save and its default protocol"
        ) from error
    except (LookupError, AttributeError, TypeError, AssertionError) as error:
        raise RuntimeError(repr(error)) from error
    leaves = {}
    for keys, leaf in _walk(loaded, ()):
        if (name := "/".join(keys) if keys else UNNAMED) in leaves:
            raise UnusableError(f"{path} has two entries that would both be named {name!r}")
        leaves[name] = leaf
    return leaves


def _walk(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if _is_tensor(value) or _is_plain(value):
        yield keys, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(item, (*keys, str(key)))


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "is_meta")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(item is None or _is_plain(item) for item in value)
    return isinstance(value, _SCALARS)


def _array(name: str, path: Path, leaf: Any) -> Stored:
    what = f"{name or path.stem} in {path}"
    if not _is_tensor(leaf):
        return Held(name, path, _from_lists(what, leaf))
    if leaf.is_nested:
        raise UnusableError(f"{what} is a nested tensor; pad it, and save its attention_mask")
    if (dtype := _DTYPES.get(str(leaf.dtype))) is None:
        raise UnusableError(f"{what} is {leaf.dtype}, which rjax cannot read; save it as float32")
    if not leaf.is_meta:
        dense = leaf.detach().to_dense().resolve_neg()
        bits = dense.view(_torch(path).int16) if dtype == jnp.bfloat16 else dense
        return Held(name, path, bits.numpy().view(dtype))
    offset, _ = _place(leaf) or (None, 0)
    if offset is None:
        raise UnusableError(f"{what} was saved from the meta device, and has no values")
    offset += leaf.storage_offset() * dtype.itemsize
    return Raw(name, path, leaf.shape, dtype, offset, leaf.stride())


def _from_lists(what: str, lists: Any) -> np.ndarray:
    try:
        array = np.array(lists)
    except ValueError as error:
        raise UnusableError(f"{what} holds lists of different lengths; pad them to one") from error
    if array.dtype.hasobject:
        raise UnusableError(f"{what} holds None, or a number too large for 64 bits")
    return array


def _torch(path: Path) -> Any:
    advice = (
        f"{path} is a pickle, which only PyTorch {_OLDEST} or later reads without running its "
        f'code; install that with pip install "torch>={_OLDEST}"'
    )
    try:
        import torch  # pyright: ignore[reportMissingImports]
    except ImportError as error:
        raise UnusableError(advice) from error
    if torch.__version__ < _OLDEST:  # PyTorch compares these as versions
        raise UnusableError(advice)
    return torch

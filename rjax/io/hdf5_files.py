"""The datasets of an HDF5 file, named by their paths in it. Nothing outside the file is read."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rjax.io.layouts import SLAB_BYTES, Contents, Stored, UnusableError, reading

_MOST_HOPS = 16  # HDF5's own limit on a chain of soft links
_STRINGS_AT_ONCE = 2**16


def hdf5_contents(path: Path) -> Contents:
    with _opened(path) as file:
        names = list(_names(path, file, "", []))
    return {name: functools.partial(_Dataset, name, path) for name in names}


class _Dataset(Stored):
    def __init__(self, name: str, path: Path) -> None:
        h5py, what = _h5py(path), f"{name} in {path}"
        self._name = name
        with reading(what), _opened(path) as file:
            dataset = _follow(path, file, name)
            # Before the shape is asked for, which can already open a virtual dataset's sources.
            if dataset is None or dataset.is_virtual or dataset.external:
                raise UnusableError(
                    f"{what} is an external link, or has external or virtual storage, and rjax "
                    "reads no file but those it is given; copy the data in, or give their own files"
                )
            self._is_text = h5py.check_string_dtype(dataset.dtype) is not None
            if dataset.shape is None or not (self._is_text or dataset.dtype.kind in "biuf"):
                raise UnusableError(
                    f"{what} is no table of real numbers or text: it is empty, ragged, complex or "
                    "made of records; save each field as a dataset, with one length for all rows"
                )
            _require_filters(h5py, dataset, what)
            super().__init__(name, path, dataset.shape, dataset.dtype)
            if self._is_text:  # the file does not record the length of its longest string
                widths = (part.itemsize // 4 for part in self._parts(dataset, _STRINGS_AT_ONCE))
                self.dtype = np.dtype(f"U{max(widths, default=1)}")

    def pieces(self, count: int) -> Iterator[np.ndarray]:
        (path,) = self.files
        with reading(self.what), _opened(path) as file:
            dataset = _follow(path, file, self._name)
            if dataset.chunks and self.size:  # a chunk is unpacked whole for any row of it
                band = dataset.chunks[0] * self.size // self.shape[0]
                most = SLAB_BYTES // self.dtype.itemsize
                count = max(count, min(most, -(-count // band) * band))
            for part in self._parts(dataset, count):
                yield part.astype(self.dtype, copy=False)

    def _parts(self, dataset: Any, count: int) -> Iterator[np.ndarray]:
        # As UTF-8 whatever the file says, since h5py marks all bytes as ASCII.
        values = dataset.asstr("utf-8", "backslashreplace") if self._is_text else dataset
        for rows in self.slices(count):
            yield np.asarray(values[rows], str if self._is_text else None).ravel()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream, _h5py(path).File(stream, "r") as file:
            yield file
    except (KeyError, TypeError, OverflowError) as error:  # h5py's words for a damaged object
        raise ValueError(str(error)) from error


def _names(path: Path, file: Any, prefix: str, ancestors: list[Any]) -> Iterator[str]:
    """Yield the datasets under a group, and its external links, so that they can be refused."""
    h5py, group = _h5py(path), _follow(path, file, prefix)
    for key in group:
        try:
            item = _follow(path, file, name := posixpath.join(prefix, key))
        except FileNotFoundError:
            continue
        if item is None or isinstance(item, h5py.Dataset):
            yield name
        elif isinstance(item, h5py.Group) and item not in (within := [*ancestors, group]):
            yield from _names(path, file, name, within)


def _follow(path: Path, file: Any, name: str) -> Any:
    """Return what a name leads to, or None if the way leaves the file.

    It goes link by link, since HDF5 would follow a soft link on through an external one.
    """
    h5py, item, keys, hops = _h5py(path), file["/"], name.split("/"), 0
    while keys:
        if (key := keys.pop(0)) in ("", "."):
            continue
        link = item.get(key, getlink=True) if isinstance(item, h5py.Group) else None
        if link is None or hops > _MOST_HOPS:
            raise FileNotFoundError(f"{name} leads nowhere")
        if isinstance(link, h5py.HardLink):
            item = item[key]
        elif isinstance(link, h5py.SoftLink):
            item = file["/"] if link.path.startswith("/") else item
            keys, hops = [*link.path.split("/"), *keys], hops + 1
        else:
            return None
    return item


def _require_filters(h5py: Any, dataset: Any, what: str) -> None:
    properties = dataset.id.get_create_plist()
    for number, *_ in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise UnusableError(
                f"{what} is compressed by filter {number}, which h5py lacks; save it with gzip or "
                "lzf, or set HDF5_PLUGIN_PATH to a folder that has the filter"
            )


def _h5py(path: Path) -> Any:
    try:
        import h5py
    except ImportError as error:
        raise UnusableError(
            f"reading {path} needs h5py; install it with pip install h5py"
        ) from error
    return h5py

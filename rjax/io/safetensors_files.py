"""The arrays of a .safetensors file. The library reads local paths only, and maps them."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from rjax.inputs.paths import size_of
from rjax.io.layouts import Contents, Raw, Stored, UnusableError, reading

_MOST_HEADER_BYTES = 10**8  # the format's own limit
_DTYPES = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8"), "BF16": np.dtype(jnp.bfloat16)} | {
    f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}")
    for kind, sizes in {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}.items()
    for size in sizes
}


def safetensors_contents(path: Path) -> Contents:
    return read_header(path)[1]


def read_header(path: Path) -> tuple[dict[str, str], Contents]:
    """Return a file's metadata and its arrays, which must fill the rest of it without a gap."""
    size = size_of(path)
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise ValueError("it has no whole header")
        header = json.loads(stream.read(length))
    contents, end = {}, 0
    try:
        metadata = dict(header.pop("__metadata__", None) or {})
        entries = [(entry["data_offsets"], name, entry) for name, entry in header.items()]
        for (first, last), name, entry in sorted(entries):
            shape = tuple(map(int, entry["shape"]))
            if first != end or min(shape, default=0) < 0:
                raise ValueError(f"its header misplaces {name}")
            place = 8 + length + first, last - first
            contents[name] = functools.partial(_array, name, path, shape, entry["dtype"], *place)
            end = last
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("its header is no table of arrays") from error
    if 8 + length + end != size:
        raise ValueError(f"it has {size:,} bytes, and its header tells of {8 + length + end:,}")
    return metadata, contents


def _array(
    name: str, path: Path, shape: tuple[int, ...], kind: Any, offset: int, size: int
) -> Stored:
    if (dtype := _DTYPES.get(str(kind))) is None:
        raise UnusableError(f"{name} has the dtype {kind}, which rjax cannot read; save it as F32")
    with reading(f"{name} in {path}"):
        if math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"{size:,} bytes do not make the shape {shape}")
    return Raw(name, path, shape, dtype, offset)

"""Checks on matrices and sizes. A bad value that is traced turns into NaN instead."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from rjax.inputs.arguments import Valid, as_array, require_all, require_count
from rjax.numerics.backend import is_traced
from rjax.processes.operators import Values
from rjax.processes.rounding import frozen

_MOST_WORDS = 2**24


def as_parameters(name: str, matrices: Any, **vectors: Any) -> tuple[list[Values], Valid]:
    """Return the matrices, then the vectors that are not None, as finite floats of one dtype."""
    given = {name: matrices} | {key: value for key, value in vectors.items() if value is not None}
    arrays = {key: as_array(key, value) for key, value in given.items()}
    shape = arrays[name].shape
    if len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
        raise ValueError(f"{name} must have shape (symbols, from, to), with from = to, not {shape}")
    for key in arrays.keys() - {name}:
        if arrays[key].shape != shape[2:]:
            raise ValueError(f"{key} must have shape {shape[2:]}, not {arrays[key].shape}")
    return as_floats(arrays)


def as_floats(arrays: Mapping[str, Values]) -> tuple[list[Values], Valid]:
    """Return the named arrays as finite floats, as wide as the first."""
    dtype = next(iter(arrays.values())).dtype
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8
    converted, valid = [], True
    for key, array in arrays.items():
        if is_traced(arrays):
            array = jnp.asarray(array, np.float32 if narrow else float)
        else:
            array = frozen(np.array(array, np.float32 if narrow else np.float64))
        valid &= require_all(abs(array) < np.inf, array, key + "{place} is {value}")
        converted.append(array)
    return converted, valid


def as_scalars(limits: Mapping[str, tuple[float, float]], *values: Any) -> list[Values]:
    """Check named numbers against their limits; return 0-d arrays, NaN for a bad traced one."""
    scalars = []
    for (name, (low, high)), value in zip(limits.items(), values, strict=True):
        scalar = as_array(name, value)
        if scalar.shape != ():
            raise ValueError(f"{name} must be one number, not {scalar.shape}; vmap over it")
        inside = (scalar >= low) & (scalar <= high) & (abs(scalar) < np.inf)
        require_all(inside, scalar, f"{name} must be finite, from {low} to {high}, not {{value}}")
        scalars.append(
            jnp.where(inside, scalar, jnp.nan) if is_traced(scalar) else scalar.astype(np.float64)
        )
    return scalars


def require_words(symbols: int, length: Any, limit: int = _MOST_WORDS) -> int:
    length = require_count("length", length, 0)
    if length > longest_word(symbols, limit):
        raise ValueError(
            f"length {length} means {symbols}^{length} words, and the limit is {limit:,}; "
            f"the most is {longest_word(symbols, limit)}"
        )
    return length


def longest_word(symbols: int, limit: int) -> int:
    return int(math.log(limit + 0.5, max(symbols, 2)))

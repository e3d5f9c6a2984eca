"""Checks on matrices, tokens and sizes. A bad value that is traced turns into NaN instead."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import Valid, as_array, checked_symbols, require_all, require_count
from rjax.numerics.backend import is_traced
from rjax.processes.operators import Values

SUM_TOLERANCE = 1e-5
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

    narrow = jnp.issubdtype(arrays[name].dtype, jnp.floating) and arrays[name].dtype.itemsize < 8
    converted, valid = [], True
    for key, array in arrays.items():
        if is_traced(arrays):
            array = jnp.asarray(array, np.float32 if narrow else float)
        else:
            array = np.array(array, np.float32 if narrow else np.float64)
            array.flags.writeable = False
        valid &= require_all(abs(array) < np.inf, array, key + "{place} is {value}")
        converted.append(array)
    return converted, valid


def require_close(values: Values, wanted: Values, message: str, scale: Values = 1) -> Valid:
    return require_all(abs(values - wanted) <= SUM_TOLERANCE * scale, values, message)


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


def checked_tokens(tokens: Any, symbols: int) -> tuple[Array | np.ndarray, Valid]:
    array, valid = checked_symbols(tokens, symbols)
    if array.ndim != 1:
        raise ValueError(
            f"tokens must be one sequence, of shape (length,), not {array.shape}; vmap over a batch"
        )
    return array, valid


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

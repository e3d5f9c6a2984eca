"""Passes over large NumPy arrays, each of which reads them once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from rjax.numerics.checks import evaluate_now

_BLOCK_ELEMENTS = 2**15
_ALIGNMENT = 64  # a CPU device adopts memory on this boundary, and copies any other


def column_extremes(array: np.ndarray) -> np.ndarray:
    """The least and the greatest of each column, (2, d) in float64. NaN wins both."""
    if not len(array):
        return np.zeros((2, array.shape[1]))
    size = max(1, _BLOCK_ELEMENTS // array.shape[1]) if array.flags.c_contiguous else len(array)
    with np.errstate(all="ignore"):
        if len(array) <= size:
            return np.array([array.min(0), array.max(0)], np.float64)
        low, high = array[-size:].copy(), array[-size:].copy()
        for start in range(0, len(array) - size, size):
            np.minimum(low, array[start : start + size], out=low)
            np.maximum(high, array[start : start + size], out=high)
        return np.array([low.min(0), high.max(0)], np.float64)


def to_device(array: np.ndarray, dtype: DTypeLike, origin: np.ndarray | None = None) -> Array:
    """`array` less `origin`, rounded to `dtype` only then, for the price of one copy."""
    if origin is None and array.dtype == dtype and jax.default_backend() != "cpu":
        return evaluate_now(jnp.asarray, array)
    copy = _aligned(array.shape, np.dtype(dtype))
    with np.errstate(all="ignore"):
        if origin is None:
            np.copyto(copy, array, casting="unsafe")
        else:
            np.subtract(array, origin, out=copy, dtype=np.float64)
    return evaluate_now(jax.device_put, copy)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)

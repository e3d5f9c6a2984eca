"""Windows of symbols: their kernels and codes, and a process's table of pasts and futures."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from rjax.inputs.arguments import namespace
from rjax.kernels.base import BaseKernel
from rjax.kernels.labels import Delta, Hamming
from rjax.numerics.backend import is_traced
from rjax.numerics.linalg import host_matmul

_MOST_PAIRS, _MOST_EXACT_WORDS = 2**20, 2048
_MOST_COUNTED_WORDS = 1024


def window_kernel(symbols: int, length: int) -> BaseKernel:
    """Return `Delta` if a window has few enough possible words to count, and else `Hamming`."""
    return Delta(symbols) if symbols**length <= _MOST_COUNTED_WORDS else Hamming()


def is_process(source: Any, mask: Any, categorical: bool | None) -> bool:
    """Whether `source` is a process, which takes none of the options that describe a series."""
    if hasattr(source, "local_distribution"):
        raise ValueError("source is an EHMM; give its local or its global distribution")
    found = hasattr(source, "word_probabilities")
    if found and (mask is not None or categorical is False):
        raise ValueError("source is a process, so mask and categorical=False do not apply")
    return found


def encode(alphabet: np.ndarray, symbols: Any) -> Any:
    """Return the index of each symbol in the alphabet."""
    if is_traced(symbols):
        places = jnp.searchsorted(alphabet, symbols)
        return jnp.where(jnp.asarray(alphabet)[places] == symbols, places, -1)
    array = np.asarray([list(row) if isinstance(row, str) else row for row in symbols])
    if not (known := np.isin(array, alphabet)).all():
        raise ValueError(f"{array[~known][0].item()!r} is not a symbol of the series")
    return np.searchsorted(alphabet, array)


def joint_table(process: Any, past: int, gap: int, future: int) -> Any:
    """P(past word, future word) with `gap` unseen symbols between, from the process's start."""
    if process.symbols ** (past + future) > _MOST_PAIRS:
        raise ValueError(
            f"past and future make {process.symbols}^{past + future} pairs of words, and the limit "
            f"is {_MOST_PAIRS:,}; shorten them, or pass a sample of the process"
        )
    if hasattr(process, "window_factors"):
        before, step, after = process.window_factors(past, future)
        table = host_matmul(host_matmul(before, power(step, gap)), after)
        return namespace(table).maximum(table, 0)  # a generalised HMM's zeros may round below 0
    table = process.word_probabilities(past + gap + future)
    return table.reshape(process.symbols**past, -1, process.symbols**future).sum(1)


def power(matrix: Any, exponent: int) -> Any:
    result = np.eye(len(matrix), dtype=matrix.dtype)
    for bit in bin(exponent)[2:]:
        result = host_matmul(result, result)
        result = host_matmul(result, matrix) if bit == "1" else result
    return result


def exact_kernel(symbols: int, length: int) -> BaseKernel:
    if symbols**length > _MOST_EXACT_WORDS:
        raise ValueError(
            f"a window of {length} has {symbols}^{length} words, and the default kernel takes "
            f"{_MOST_EXACT_WORDS:,}; shorten it, or give a kernel such as Hamming()"
        )
    return Delta(symbols)

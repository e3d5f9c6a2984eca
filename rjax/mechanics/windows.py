"""Pairs of a past and a future window, from a process or from a series."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from rjax.inputs.arguments import as_array, namespace, require_all
from rjax.kernels.base import BaseKernel
from rjax.kernels.labels import Delta, Hamming
from rjax.kernels.radial import RBF
from rjax.numerics.backend import is_traced
from rjax.numerics.linalg import host_matmul

_MOST_PAIRS, _MOST_EXACT_WORDS = 2**20, 2048
_MOST_COUNTED_WORDS = 1024


class Series(NamedTuple):
    """Sequences laid end to end, as (steps, d). With an `alphabet`, the values index it."""

    values: Any
    lengths: np.ndarray
    alphabet: np.ndarray | None

    def starts(self, span: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each run of `span` steps within one sequence begins, and in which sequence."""
        sequences = np.repeat(np.arange(len(self.lengths)), self.lengths)
        steps = np.arange(len(sequences))
        starts = steps[steps + span <= np.cumsum(self.lengths)[sequences]]
        if len(starts) < 4 * span:
            raise ValueError(
                f"the series has {len(starts)} windows of {span} steps, and needs {4 * span}"
            )
        return starts, sequences[starts]

    def windows(self, starts: np.ndarray, length: int) -> Any:
        return self.values[starts[:, None] + np.arange(length)].reshape(len(starts), -1)

    def default_kernel(self, length: int) -> BaseKernel:
        if self.alphabet is None:
            return RBF()
        return window_kernel(len(self.alphabet), length * self.values.shape[1])


def window_kernel(symbols: int, length: int) -> BaseKernel:
    """Return `Delta` if a window has few enough possible words to count, and else `Hamming`."""
    return Delta(symbols) if symbols**length <= _MOST_COUNTED_WORDS else Hamming()


def is_process(source: Any) -> bool:
    if hasattr(source, "local_distribution"):
        raise ValueError("source is an EHMM; give its local or its global distribution")
    return hasattr(source, "word_probabilities")


def as_series(name: str, source: Any, *, as_symbols: bool) -> Series:
    """Read `source` as a `Series`. Text is always symbols, and integers are if `as_symbols`."""
    if isinstance(source, list | tuple) and any(isinstance(s, str) and len(s) > 1 for s in source):
        raise ValueError(
            f"{name} is a list of strings, which is ambiguous: pass [list(s) for s in {name}] if "
            f"each is a sequence, or numpy.array({name}) if each is a symbol"
        )
    several = isinstance(source, list | tuple) and source and np.ndim(source[0]) > 0
    parts = [_steps(name, part) for part in source] if several else [_steps(name, source)]
    if len({(part.shape[2], part.dtype.kind in "US") for part in parts}) > 1:
        raise ValueError(f"the sequences of {name} differ in width or in kind")
    lengths = np.concatenate([np.full(len(part), part.shape[1]) for part in parts])
    values = namespace(parts).concatenate([part.reshape(-1, part.shape[2]) for part in parts])
    if jnp.issubdtype(values.dtype, jnp.floating):
        require_all(abs(values) < np.inf, values, name + " has {value} at [step, column] {place}")
    elif as_symbols or values.dtype.kind in "US":
        if is_traced(values):
            raise ValueError(f"{name} is traced, so its symbols are unknown; give a kernel")
        alphabet, codes = np.unique(values, return_inverse=True)
        return Series(codes.reshape(values.shape).astype(np.int32), lengths, alphabet)
    return Series(values, lengths, None)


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


def _steps(name: str, source: Any) -> Any:
    """Return one part of a series as an array of shape (sequences, steps, d)."""
    source = list(source) if isinstance(source, str) else source
    is_text = not is_traced(source) and np.asarray(source).dtype.kind in "US"
    array = np.asarray(source) if is_text else as_array(name, source)
    if array.ndim == 2 and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"{name} is a table of symbols, which is ambiguous: pass list({name}) if each row is a "
            f"sequence, or {name}[None] if each row is a step"
        )
    if not 1 <= array.ndim <= 3 or not array.size:
        raise ValueError(
            f"{name} must be a process, or a series of shape (steps,), (steps, d) or (sequences, "
            f"steps, d), or a list of series; not of shape {array.shape}"
        )
    return array[None, :, None] if array.ndim == 1 else array.reshape(-1, *array.shape[-2:])

"""Spectral learning: a generalised HMM or an EHMM from the SVD of a Hankel matrix."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from rjax.inputs.arguments import (
    namespace,
    require,
    require_all,
    require_count,
    require_scalar,
)
from rjax.numerics.backend import is_traced
from rjax.numerics.linalg import epsilon, host_matmul
from rjax.numerics.pytree import pytree
from rjax.processes.base import Process
from rjax.processes.checks import require_words
from rjax.processes.ehmm import EHMM
from rjax.processes.ghmm import GHMM, normalized_ghmm
from rjax.processes.operators import Values
from rjax.processes.padding import checked_tokens, packed

_MOST_WORDS = 2**23
_TIE = 1e-6


@pytree
class Hankel:
    """A Hankel matrix: the values g(u v) for all prefixes u and suffixes v up to a length L.

    g is the probability of a word or, with `logits`, the centred logit of its last symbol.

    Args:
        probabilities: P(w) for the words of length 2L + 1, with an axis for each position.
            `from_process` and `from_tokens` compute it.

    Example:
        >>> from rjax import processes
        >>> hankel = processes.Hankel.from_process(processes.even(), 2)
        >>> print(int((hankel.singular_values() > 1e-9).sum()))
        2
        >>> print(f"{hankel.learn_ghmm(2).entropy_rate().value:.4f}")
        0.6667
    """

    probabilities: Values

    def __repr__(self) -> str:
        shape = np.shape(self.probabilities)
        return f"Hankel(symbols={shape[-1]}, length={len(shape) // 2})"

    @classmethod
    def from_process(cls, process: Process, length: int) -> "Hankel":
        """Build the exact Hankel matrix of a process.

        Args:
            process: Any `Process`.
            length: L, the longest prefix and suffix.

        Returns:
            A `Hankel`, in float64 unless the process is traced.
        """
        if not isinstance(process, Process):
            raise ValueError(f"process must be a distribution over sequences, not {process!r}")
        size = _word_length(process.symbols, length)
        if is_traced(process):
            return cls(process.word_probabilities(size))
        with jax.enable_x64(), jax.ensure_compile_time_eval():
            return cls(np.asarray(process.word_probabilities(size)))

    @classmethod
    def from_tokens(
        cls,
        tokens: ArrayLike,
        length: int,
        *,
        symbols: int,
        mask: ArrayLike | None = None,
        stationary: bool = True,
        smoothing: float = 0.0,
    ) -> "Hankel":
        """Estimate the Hankel matrix by counting words in data.

        Args:
            tokens: One sequence, or a batch of shape (sequences, positions).
            length: L, the longest prefix and suffix.
            symbols: The size of the vocabulary.
            mask: Shaped like `tokens`, and false at padding, which is skipped whatever its id.
            stationary: Whether every window of 2L + 1 tokens counts, or only each sequence's first.
            smoothing: Added to the count of every word.

        Returns:
            A `Hankel` of the words' frequencies.

        Example:
            >>> from rjax.processes import Hankel
            >>> tokens, mask = [[0, 1, 1, 9], [9, 0, 1, 0]], [[1, 1, 1, 0], [0, 1, 1, 1]]
            >>> print(Hankel.from_tokens(tokens, 1, symbols=2, mask=mask).probabilities[0, 1])
            [0.5 0.5]
        """
        size = _word_length(require_count("symbols", symbols), length)
        array, real, valid = checked_tokens(tokens, mask, symbols)
        if array.ndim not in (1, 2) or array.shape[-1] < size or not array.size:
            raise ValueError(
                f"tokens must be one or several sequences of at least {size} tokens, "
                f"not of shape {array.shape}"
            )
        xp = namespace(array, real)
        valid &= require_scalar("smoothing", smoothing, zero_ok=True)
        windows = array.shape[-1] - size + 1 if stationary else 1
        whole = None
        if real is not None:
            array = packed(array, real)
            whole = (np.arange(windows) + size <= real.sum(-1, keepdims=True)).ravel()
            valid &= require(whole.any(), f"mask leaves no sequence of at least {size} tokens")
            whole = whole.astype(np.int32)
        words = xp.zeros_like(array[..., :windows])
        for offset in range(size):
            words = words * symbols + array[..., offset : offset + windows]
        extent = {"minlength" if xp is np else "length": symbols**size}
        counts = xp.bincount(words.ravel(), whole, **extent) + smoothing
        table = xp.where(valid, counts / counts.sum(), np.nan)
        return cls(table.reshape((symbols,) * size))

    def matrix(self, *, logits: bool = False) -> Values:
        """Lay out the Hankel matrix as an array.

        Args:
            logits: Whether g is the centred logit instead of the probability.

        Returns:
            G[u, v] = g(u v), with words in order of length, and then as in a dictionary.
        """
        return _blocks(self._values(logits), 0)[0]

    def singular_values(self, *, logits: bool = False) -> Values:
        """Compute the singular values of the Hankel matrix.

        Args:
            logits: As for `matrix`.

        Returns:
            The values in falling order. The dimension to learn is where they drop.
        """
        return namespace(self).linalg.svd(self.matrix(logits=logits), compute_uv=False)

    def learn_ghmm(self, dimension: int) -> GHMM:
        """Learn a generalised HMM from the matrix of probabilities.

        Args:
            dimension: The number of singular values to keep, at most the rank.

        Returns:
            A `GHMM`, adjusted so that its probabilities sum to 1.
        """
        return normalized_ghmm(*self._learn(dimension, logits=False))

    def learn_ehmm(self, dimension: int) -> EHMM:
        """Learn an EHMM from the matrix of logits. Every word needs a positive probability.

        Args:
            dimension: The number of singular values to keep, at most the rank.

        Returns:
            An `EHMM` whose local distribution approximates the process.
        """
        matrices, start, final = self._learn(dimension, logits=True)
        return EHMM(matrices, start, final=final)

    def _values(self, logits: bool) -> list[Values]:
        """g on the words of each length, from 0 up."""
        xp, symbols = namespace(self), self.probabilities.shape[-1]
        tables = [xp.asarray(self.probabilities).ravel()]
        for _ in range(self.probabilities.ndim):
            tables.insert(0, tables[0].reshape(-1, symbols).sum(1))
        if not logits:
            return tables
        require_all(
            self.probabilities > 0,
            self.probabilities,
            "the word {place} has probability 0, and so no logit; for counts, give smoothing",
        )
        logs = [xp.log(table).reshape(-1, symbols) for table in tables[1:]]
        return [0 * tables[0], *((log - log.mean(1, keepdims=True)).ravel() for log in logs)]

    def _learn(self, dimension: Any, *, logits: bool) -> tuple[Values, Values, Values]:
        count, values = require_count("dimension", dimension), self._values(logits)
        matrix = _blocks(values, 0)[0]
        if count > len(matrix):
            raise ValueError(f"dimension {count} exceeds the {len(matrix)} rows of this matrix")
        left, strengths, right = namespace(self).linalg.svd(matrix, full_matrices=False)
        floor = len(matrix) ** 0.5 * 8 * epsilon(matrix.dtype) * strengths[0]
        rank = (strengths > floor).sum()
        valid = require_all(rank >= count, rank, f"dimension {count} exceeds the rank, {{value}}")
        if (
            not is_traced(self)
            and count < rank
            and strengths[count] > (1 - _TIE) * strengths[count - 1]
        ):
            warnings.warn(
                f"dimension {count} splits tied singular values, so the model is arbitrary; "
                "take one more or one fewer",
                RuntimeWarning,
                stacklevel=3,
            )
        # Splitting the singular values evenly keeps both end vectors of moderate size.
        roots = namespace(self).where(valid, strengths[:count] ** -0.5, np.nan)
        onto, back = (left[:, :count] * roots).T, right[:count].T * roots
        matrices = host_matmul(host_matmul(onto, _blocks(values, 1)), back)
        return matrices, host_matmul(matrix[0], back), host_matmul(onto, matrix[:, 0])


def _blocks(values: list[Values], middle: int) -> Values:
    """G[x, u, v] = g(u x v), for the words x of `middle` symbols."""
    xp, symbols, lengths = namespace(values), len(values[1]), range(len(values) // 2)

    def block(before: int, after: int) -> Values:
        table = values[before + middle + after].reshape(symbols**before, -1, symbols**after)
        return table.transpose(1, 0, 2)

    return xp.block([[block(before, after) for after in lengths] for before in lengths])


def _word_length(symbols: int, length: Any) -> int:
    try:
        return require_words(symbols, 2 * require_count("length", length) + 1, _MOST_WORDS)
    except ValueError as error:
        raise ValueError(f"a Hankel matrix needs the words of 2 × length + 1: {error}") from error

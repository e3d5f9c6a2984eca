"""An EHMM's distribution over whole words, computed from their first and second halves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import require_count
from rjax.numerics.batches import map_batches
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static
from rjax.processes.base import Process, Trace
from rjax.processes.checks import require_words
from rjax.processes.draws import draw, thresholds
from rjax.processes.operators import Operators, Values, invariant_span
from rjax.processes.padding import packed

_MOST_WORDS = 2**28
_BLOCK = 2**20


@pytree
class GlobalDistribution(Process):
    """P(w) ∝ exp z(w) for words of `length` symbols.

    `log_masses` has log Σ exp z over the words that share each first half, and `endings` has
    Hᵛ φ for each second half v.
    """

    operators: Operators
    start: Values
    final: Values
    endings: Array
    log_masses: Array
    length: int = static()

    def __repr__(self) -> str:
        return f"{Process.__repr__(self)[:-1]}, length={self.length})"

    def predictive_basis(self) -> np.ndarray:
        matrices, tolerance = self.operators.on_host("predictive_basis")
        futures = invariant_span(matrices, np.asarray(self.final, np.float64)[:, None], tolerance)
        differences = np.hstack(list((matrices - matrices[0]) @ futures))
        return invariant_span(matrices, differences, tolerance)

    def _require_length(self, length: int) -> None:
        super()._require_length(length)
        if length > self.length:
            raise ValueError(
                f"this global distribution is over words of length {self.length}, not {length}"
            )

    def _trace(self, tokens: Array, mask: Array | None = None) -> Trace:
        if mask is None or not len(tokens):
            return self._walk(len(tokens), lambda position, _: tokens[position])[1]
        # Each position has a table of its own, so the real tokens must come first.
        trace = self._trace(packed(tokens, mask)[: self.length])
        read = jnp.pad(jnp.cumsum(mask), (1, 0))
        spread = Trace(trace.vectors[read], trace.next_token[read], trace.log_probs[read[:-1]])
        return nan_unless(read[-1] <= self.length, spread)

    def _sample(self, key: Array, length: int) -> Array:
        uniforms = jax.random.uniform(key, (length,))
        return self._walk(length, lambda t, chances: draw(thresholds(chances), uniforms[t]))[0]

    def _word_table(self, length: int) -> Array:
        masses, half = self.log_masses, _first_half(self.length)
        if length > half:
            beginnings = self.operators.forward(self.start, half)
            masses = _log_masses(beginnings, self.endings, self.symbols ** (length - half))
        grouped = jax.nn.logsumexp(masses.reshape(self.symbols**length, -1), 1)
        return jax.nn.softmax(grouped).reshape((self.symbols,) * length)

    def _walk(self, length: int, choose: Callable[[int, Array], Array]) -> tuple[Array, Trace]:
        """Filter a sequence whose symbols `choose` picks from each next-token distribution."""
        table, vectors, logs, tokens = self.log_masses, [self.start], [], []
        for position in range(length + 1):
            if position == self.length:
                logs.append(jnp.full_like(logs[0], -jnp.inf))  # nothing follows a whole word
                break
            if position == _first_half(self.length):
                table = matmul(vectors[-1], self.endings)
            branches = table.reshape(self.symbols, -1)
            logs.append(jax.nn.log_softmax(jax.nn.logsumexp(branches, 1)))
            if position < length:
                tokens.append(choose(position, jnp.exp(logs[-1])))
                table = branches[tokens[-1]]
                vectors.append(self.operators.apply(vectors[-1], tokens[-1]))
        chosen, stacked = jnp.array(tokens, jnp.int32), jnp.stack(logs)
        log_probs = stacked[jnp.arange(length), chosen]
        return chosen, Trace(jnp.stack(vectors), jnp.exp(stacked), log_probs)


def global_distribution(operators: Operators, start: Values, final: Values, length: Any) -> Process:
    length = require_words(operators.symbols, require_count("length", length), _MOST_WORDS)
    endings, log_masses = _tables(operators, start, final, length)
    return GlobalDistribution(operators, start, final, endings, log_masses, length)


@jax.jit(static_argnums=3)
def _tables(operators: Operators, start: Array, final: Array, length: int) -> tuple[Array, Array]:
    half = _first_half(length)
    endings = operators.backward(final, length - half)
    return endings, _log_masses(operators.forward(start, half), endings, 1)[:, 0]


def _log_masses(beginnings: Array, endings: Array, groups: int) -> Array:
    """log Σ exp z for each beginning, over each of `groups` equal runs of endings."""

    def block(rows: Array) -> Array:
        return jax.nn.logsumexp(matmul(rows, endings).reshape(len(rows), groups, -1), 2)

    return map_batches(block, beginnings, max(1, _BLOCK // endings.shape[1]))


def _first_half(length: int) -> int:
    return length - length // 2

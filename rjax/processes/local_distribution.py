"""The distribution that an EHMM defines token by token."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import namespace, require_count
from rjax.numerics.linalg import host_matmul, matmul, safe_log
from rjax.numerics.pytree import pytree
from rjax.processes.base import Process
from rjax.processes.checks import longest_word
from rjax.processes.draws import draw, thresholds
from rjax.processes.operators import Operators, Values, invariant_span
from rjax.processes.stepwise import Stepwise

_MOST_STARTS = 2**16


class _Local(Stepwise):
    final: Values

    def predictive_basis(self) -> np.ndarray:
        matrices, tolerance = self.operators.on_host("predictive_basis")
        differences = (matrices - matrices[0]) @ np.asarray(self.final)
        return invariant_span(matrices, differences.T, tolerance)


@pytree
class LocalDistribution(_Local):
    """P(x | w) = softmaxₓ z(w x)."""

    operators: Operators
    start: Values
    final: Values

    __repr__ = Process.__repr__

    def _begin(self) -> Array:
        return self.start

    def _predict(self, state: Array) -> Array:
        return jax.nn.log_softmax(_relative_logits(self.operators, self.final, state))

    def _advance(self, state: Array, symbol: Array) -> Array:
        return self.operators.apply(state, symbol)


@pytree
class UnsynchronizedDistribution(_Local):
    """A mixture of local distributions, from `starts` that are hidden from the observer."""

    operators: Operators
    starts: Values
    final: Values
    weights: Values

    __repr__ = Process.__repr__

    @property
    def _step_cost(self) -> int:
        return len(self.starts) * super()._step_cost

    def _begin(self) -> tuple[Array, Array]:
        return self.starts, safe_log(self.weights)

    def _predict(self, state: tuple[Array, Array]) -> Array:
        return jax.nn.logsumexp(self._joint(state), 0)

    def _advance(self, state: tuple[Array, Array], symbol: Array) -> tuple[Array, Array]:
        vectors = matmul(state[0], self.operators.entries[symbol])
        return vectors, jax.nn.log_softmax(self._joint(state)[:, symbol])

    def _vector(self, state: tuple[Array, Array]) -> Array:
        return matmul(jnp.exp(state[1]), state[0])

    def _joint(self, state: tuple[Array, Array]) -> Array:
        logits = _relative_logits(self.operators, self.final, state[0])
        return state[1][:, None] + jax.nn.log_softmax(logits)

    def _sample(self, key: Array, length: int) -> Array:
        start_key, key = jax.random.split(key)
        start = self.starts[draw(thresholds(self.weights), jax.random.uniform(start_key))]
        return LocalDistribution(self.operators, start, self.final)._sample(key, length)


def local_distribution(operators: Operators, start: Values, final: Values, phases: Any) -> Process:
    if require_count("phases", phases) == 1:
        return LocalDistribution(operators, start, final)
    if phases > (most := longest_word(operators.symbols, _MOST_STARTS) + 1):
        raise ValueError(f"phases must be at most {most} with {operators.symbols} symbols")

    xp = namespace(operators, start, final)
    vectors = [operators.forward(start, unseen) for unseen in range(phases)]
    chances = [xp.ones(1, start.dtype) / phases]
    for level in vectors[:-1]:
        logits = _relative_logits(operators, final, level)
        odds = xp.exp(logits - logits.max(1, keepdims=True))
        chances.append((chances[-1][:, None] * odds / odds.sum(1, keepdims=True)).ravel())
    starts, weights = xp.vstack(vectors), xp.concatenate(chances)
    if xp is np:
        starts, weights = _merged(np.asarray(starts), np.asarray(weights))
    return UnsynchronizedDistribution(operators, starts, final, weights)


def _relative_logits(operators: Operators, final: Values, vectors: Values) -> Values:
    """Return z(w x) − z(w 0), in which a term that all symbols share cancels exactly."""
    emission = operators.closed(final)
    return host_matmul(vectors, (emission - emission[0]).T)


def _merged(vectors: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the vectors that differ only by rounding."""
    step = np.finfo(vectors.dtype).eps ** (2 / 3) * np.abs(vectors).max(0) + np.finfo("f4").tiny
    cells = np.rint(vectors / step).astype(np.int64)
    _, firsts, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    return vectors[firsts], np.bincount(inverse, weights).astype(weights.dtype)

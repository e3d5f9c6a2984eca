"""Reading and drawing a sequence from a rule for one step."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.processes.base import Process, Trace
from rjax.processes.draws import draw, thresholds
from rjax.processes.padding import scan_tokens


class Stepwise(Process):
    """A process that is read, and drawn, one symbol after another."""

    @abc.abstractmethod
    def _begin(self) -> Any: ...

    @abc.abstractmethod
    def _predict(self, state: Any) -> Array:
        """The log-probability of each next symbol."""

    @abc.abstractmethod
    def _advance(self, state: Any, symbol: Array) -> Any: ...

    def _vector(self, state: Any) -> Array:
        return state

    def _trace(self, tokens: Array, mask: Array | None = None) -> Trace:
        def step(state: Any, symbol: Array) -> tuple[Any, tuple[Array, Array, Array]]:
            logs = self._predict(state)
            return self._advance(state, symbol), (self._vector(state), jnp.exp(logs), logs[symbol])

        last, (vectors, next_token, log_probs) = scan_tokens(step, self._begin(), tokens, mask)
        return Trace(
            jnp.vstack([vectors, self._vector(last)]),
            jnp.vstack([next_token, jnp.exp(self._predict(last))]),
            log_probs,
        )

    def _sample(self, key: Array, length: int) -> Array:
        def step(state: Any, uniform: Array) -> tuple[Any, Array]:
            symbol = draw(thresholds(jnp.exp(self._predict(state))), uniform)
            return self._advance(state, symbol), symbol

        return lax.scan(step, self._begin(), jax.random.uniform(key, (length,)))[1]

"""Hidden Markov models."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Int

from rjax.inputs.arguments import Valid, checked_key, require_all, require_count
from rjax.numerics.backend import is_traced, nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import assign, checked_pytree
from rjax.processes import information
from rjax.processes.base import Process, Trace
from rjax.processes.checks import as_parameters, require_close
from rjax.processes.draws import draw, thresholds
from rjax.processes.filtering import filter_beliefs
from rjax.processes.markov import Markov
from rjax.processes.mixed_states import DEEPEST
from rjax.processes.operators import Operators, Values
from rjax.processes.stationary import only_stationary

_MOST_JOINT_OUTCOMES = 48  # up to here, one draw for both symbol and state is quicker than two


@checked_pytree
class HMM(Markov):
    """A hidden Markov model that emits a symbol on each transition.

    Args:
        transitions: [symbol, from, to] is P(symbol, to | from).
        start: The distribution of the first state. None is the stationary one.

    Example:
        >>> import numpy as np, rjax
        >>> golden_mean = rjax.processes.HMM([[[0.5, 0], [1, 0]], [[0, 0.5], [0, 0]]])
        >>> print(np.asarray(golden_mean.beliefs([1, 0])).round(2).tolist()[1:])
        [[0.0, 1.0], [1.0, 0.0]]
        >>> print(golden_mean.log_prob([1, 1]))
        -inf
    """

    operators: Operators
    start: Values

    def __init__(self, transitions: ArrayLike, start: ArrayLike | None = None) -> None:
        (matrices, *given), valid = as_parameters("transitions", transitions, start=start)
        valid &= require_all(matrices >= 0, matrices, "transitions{place} is negative: {value}")
        valid &= require_close(
            matrices.sum((0, 2)),
            1,
            "transitions, indexed [symbol, from, to], must sum to 1 from each state, "
            "but from state {place} they sum to {value}",
        )
        assign(self, operators=Operators(matrices))
        if given:
            first, start_valid = given[0], self._check_start(given[0])
        else:
            first, start_valid = only_stationary(matrices.sum(0), self.final)
        assign(self, **vars(nan_unless(valid & start_valid, self._with(start=first))))

    @property
    def final(self) -> Values:  # pyright: ignore[reportIncompatibleVariableOverride]
        return np.ones(self.dimension, self.operators.entries.dtype)

    def sample_with_states(
        self, key: Array, length: int
    ) -> tuple[Int[Array, " length"], Int[Array, " length+1"]]:
        """Draw one sequence together with its hidden states.

        Args:
            key: A JAX random key.
            length: The number of tokens.

        Returns:
            The tokens that `sample` gives, and the states; state t comes before token t.
        """
        return _sample_path(self, checked_key(key), require_count("length", length, 0))

    def _sample(self, key: Array, length: int) -> Array:
        return _sample_path(self, key, length)[0]

    def _trace(self, tokens: Array) -> Trace:
        beliefs, log_probs = filter_beliefs(self.operators, self.start, tokens)
        return Trace(beliefs, matmul(beliefs, self.operators.closed(self.final).T), log_probs)

    def _word_table(self, length: int) -> Array:
        return self.operators.values(self.start, jnp.asarray(self.final), length)

    def _informed_losses(self, stationary: Values) -> Values:
        states = np.eye(self.dimension, dtype=stationary.dtype)
        if is_traced(self):
            each = lax.map(
                lambda row: Process._exact_losses(self._with(start=row), DEEPEST), states
            )
            return matmul(stationary, each)
        roots = states[stationary > 0].astype(np.float64)
        return information.settled_losses(self._machine(), roots, stationary[stationary > 0])

    def _check_start(self, start: Values) -> Valid:
        valid = require_all(start >= 0, start, "start{place} is negative: {value}")
        return valid & require_close(start.sum(), 1, "start must sum to 1, not {value}")


def sparse_hmm(operators: Operators, start: Values) -> HMM:
    """Build an HMM, without checks, from parts that are known to be valid."""
    return assign(object.__new__(HMM), operators=operators, start=start)


@jax.jit(static_argnums=2)
def _sample_path(hmm: HMM, key: Array, length: int) -> tuple[Array, Array]:
    hmm = lax.stop_gradient(hmm)
    matrices, states = hmm.transitions, hmm.dimension
    if hmm.symbols * states <= _MOST_JOINT_OUTCOMES:
        draws, to_both = 1, thresholds(matrices.transpose(1, 0, 2).reshape(states, -1))

        def move(state: Array, uniforms: Array) -> tuple[Array, Array]:
            return jnp.divmod(draw(to_both[state], uniforms[0]), states)
    else:
        draws, to_symbol, to_state = 2, thresholds(matrices.sum(2).T), thresholds(matrices)

        def move(state: Array, uniforms: Array) -> tuple[Array, Array]:
            symbol = draw(to_symbol[state], uniforms[0])
            return symbol, draw(to_state[symbol, state], uniforms[1])

    def step(state: Array, uniforms: Array) -> tuple[Array, tuple[Array, Array]]:
        symbol, state = move(state, uniforms)
        return state, (symbol, state)

    uniforms = jax.random.uniform(key, (length + 1, draws), hmm.start.dtype)
    first = draw(thresholds(hmm.start), uniforms[0, 0])
    tokens, path = lax.scan(step, first, uniforms[1:])[1]
    return tokens, jnp.append(first, path)

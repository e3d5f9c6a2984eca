"""Hidden Markov models."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Int

from rjax.inputs.arguments import Valid, as_array, checked_key, require_count
from rjax.numerics import linalg
from rjax.numerics.backend import is_traced, to_device, to_numpy
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import assign, checked_pytree
from rjax.processes import information
from rjax.processes.base import Process, Trace
from rjax.processes.checks import as_floats, as_parameters
from rjax.processes.draws import draw, thresholds
from rjax.processes.filtering import filter_beliefs
from rjax.processes.information import Measured
from rjax.processes.markov import Markov
from rjax.processes.mixed_states import DEEPEST
from rjax.processes.operators import Operators, Values
from rjax.processes.rounding import normalized
from rjax.processes.stationary import only_stationary

_MOST_JOINT_OUTCOMES = 48  # up to here, one draw for both symbol and state is quicker than two
_FEW_WORDS = 2**18
_FROM_EACH_STATE = "must sum to 1 from each state, but from state {place} they sum to {value}"


@checked_pytree
class HMM(Markov):
    """A hidden Markov model that emits a symbol on each transition.

    Probabilities that were rounded, to three digits or more, are scaled to sum to 1.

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
        message = f"transitions, indexed [symbol, from, to], {_FROM_EACH_STATE}"
        matrices, sums_fit = normalized("transitions", matrices, (0, 2), message, square=True)
        assign(self, operators=Operators(matrices))
        if given:
            first, start_fits = self._checked_start(given[0])
        else:
            first, start_fits = only_stationary(matrices.sum(0), self.final)
        assign(self, **vars(nan_unless(valid & sums_fit & start_fits, self._with(start=first))))

    @classmethod
    def from_emissions(
        cls, transitions: ArrayLike, emissions: ArrayLike, start: ArrayLike | None = None
    ) -> "HMM":
        """Build an HMM whose states emit the symbols, from matrices laid out as in hmmlearn.

        Args:
            transitions: [from, to] is P(to | from), as in `transmat_`.
            emissions: [state, symbol] is P(symbol | state), as in `emissionprob_`.
            start: The distribution of the state that emits the first token, as in `startprob_`.
                None is the stationary one.

        Returns:
            An `HMM` in which a state emits and then moves. So row t of `beliefs` is about the
            state that emits token t, given the tokens before it.

        Example:
            >>> import rjax
            >>> moves, emissions = [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]]
            >>> hmm = rjax.processes.HMM.from_emissions(moves, emissions, [1, 0])
            >>> print(f"{hmm.word_probabilities(2)[0, 1]:.3f}")  # 0.9 (0.7 × 0.1 + 0.3 × 0.8)
            0.279
        """
        moves, emits = as_array("transitions", transitions), as_array("emissions", emissions)
        if moves.ndim != 2 or moves.shape[0] != moves.shape[1] or not moves.size:
            raise ValueError(f"transitions must have shape (states, states), not {moves.shape}")
        if emits.ndim != 2 or len(emits) != len(moves) or not emits.size:
            raise ValueError(
                f"emissions must have shape (states, symbols) with {len(moves)} states, "
                f"not {emits.shape}"
            )
        # The narrower of the two sets how exactly the product is known.
        named = {"transitions": moves, "emissions": emits}
        order = sorted(named, key=lambda name: named[name].dtype != np.float32)
        floats, valid = as_floats({name: named[name] for name in order})
        for name, matrix in zip(order, floats, strict=True):
            square = name == "transitions"
            message = f"{name}, indexed {'[from, to]' if square else '[state, symbol]'}, "
            named[name], fits = normalized(
                name, matrix, (1,), message + _FROM_EACH_STATE, square=square
            )
            valid &= fits
        return nan_unless(
            valid, cls(named["emissions"].T[:, :, None] * named["transitions"], start)
        )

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

    def _trace(self, tokens: Array, mask: Array | None = None) -> Trace:
        beliefs, log_probs = filter_beliefs(self.operators, self.start, tokens, mask)
        return Trace(beliefs, matmul(beliefs, self.operators.closed(self.final).T), log_probs)

    def _listed_words(self, length: int) -> Array:
        if is_traced(self) or self.symbols**length > _FEW_WORDS:
            return super()._listed_words(length)
        hmm = to_numpy(self)  # quicker than compiling
        return to_device(hmm.operators.values(hmm.start, hmm.final, length))

    def _word_table(self, length: int) -> Array:
        return self.operators.values(self.start, jnp.asarray(self.final), length)

    def _traced_rate_and_excess(self) -> tuple[Measured, Measured]:
        return _rate_and_excess(self)

    def _checked_start(self, start: Values) -> tuple[Values, Valid]:
        return normalized("start", start, (0,), "start must sum to 1, not {value}")


def sparse_hmm(operators: Operators, start: Values) -> HMM:
    """Build an HMM, without checks, from parts that are known to be valid."""
    return assign(object.__new__(HMM), operators=operators, start=start)


@jax.jit
def _rate_and_excess(hmm: HMM) -> tuple[Measured, Measured]:
    """Compare observers who are told the first state's component and phase, or the state itself."""
    stationary, matrices = hmm.stationary, hmm.transitions
    size, dtype = hmm.dimension, stationary.dtype
    # Two recurrent states share a component and a phase just if their paths can meet.
    reach = lax.fori_loop(
        0,
        2 * size.bit_length(),
        lambda _, reach: jnp.sign(matmul(reach, reach)),
        (matrices.sum(0) > 0).astype(dtype),
    )
    phases = (matmul(reach, reach.T) > 0) * stationary
    phases /= linalg.nonzero(phases.sum(1, keepdims=True))

    def observe(start: Array) -> Array:
        return Process._exact_losses(hmm._with(start=start), DEEPEST)

    losses = lax.map(observe, jnp.vstack([phases, jnp.eye(size, dtype=dtype)]))
    upper, lower = matmul(stationary, losses.reshape(2, size, -1))
    shares = matmul(_predict_alike(matrices, phases).astype(dtype), stationary)
    told = -matmul(stationary, jnp.log(linalg.nonzero(shares)))
    unifilar = ((matrices > 0).sum(2) * (stationary > 0) <= 1).all()
    return information.rate_and_excess(upper, lower, stationary, told=told, exact=unifilar)


def _predict_alike(matrices: Array, beliefs: Array) -> Array:
    """Tell which pairs of beliefs agree on a random weighted sum of the words of each length."""
    matrices, beliefs = lax.stop_gradient((matrices, beliefs))
    symbols, size, _ = matrices.shape
    weights = np.random.default_rng(0).normal(size=(size, symbols)).astype(matrices.dtype)

    def extend(words: Array, weight: Array) -> tuple[Array, Array]:
        words = matmul(weight, matmul(matrices, words))
        words /= linalg.nonzero(abs(words).max())
        return words, matmul(beliefs, words)

    keys = lax.scan(extend, jnp.ones(size, matrices.dtype), jnp.asarray(weights))[1]
    return abs(keys[:, None] - keys[..., None]).max(0) <= linalg.epsilon(keys.dtype) ** (2 / 3)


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

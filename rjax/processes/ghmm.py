"""Generalised hidden Markov models, whose entries may be negative."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, require_all
from rjax.numerics import linalg
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import host_matmul, matmul
from rjax.numerics.pytree import assign, checked_pytree
from rjax.processes.checks import as_parameters, longest_word
from rjax.processes.markov import Markov
from rjax.processes.operators import Operators, Values
from rjax.processes.rounding import SUM_TOLERANCE, rescaled
from rjax.processes.stationary import only_stationary
from rjax.processes.stepwise import Stepwise

_CHECKED_WORDS = 4096
_NOISE = 16  # in units of ε: a probability below this may be a zero that did not quite cancel


@checked_pytree
class GHMM(Markov, Stepwise):
    """A generalised HMM: P(w) = η Tʷ φ, where only the probabilities need be positive.

    No finite test shows that they all are. Up to 4,096 short words are checked; later on, a symbol
    whose probability is negative, or within rounding of 0, counts as impossible. Sums that miss
    because the entries were rounded to three digits are mended.

    Args:
        transitions: T, indexed [symbol, from, to], with Σₓ Tˣ φ = φ.
        start: η, with η φ = 1. None is the stationary vector.
        final: φ.

    Example:
        >>> import rjax
        >>> transitions = [[[0.5, 0.3], [0.3, 0.5]], [[0.5, -0.3], [-0.3, 0.5]]]
        >>> ghmm = rjax.processes.GHMM(transitions, [1, 0], final=[1, 0])
        >>> print(ghmm.mixed_states(depth=1).next_token.round(2).tolist())  # at first, after 0, 1
        [[0.5, 0.5], [0.68, 0.32], [0.32, 0.68]]
    """

    operators: Operators
    start: Values
    final: Values

    def __init__(
        self, transitions: ArrayLike, start: ArrayLike | None = None, *, final: ArrayLike
    ) -> None:
        (matrices, last, *given), valid = as_parameters(
            "transitions", transitions, final=final, start=start
        )
        valid &= require_all(abs(last).max() > 0, last.max(), "final is all zeros")
        message = "transitions, summed over symbols, must map final to itself, but entry {place} "
        matrices, sums_fit = rescaled(matrices, last, last, (0, 2), message + "becomes {value}")
        assign(self, operators=Operators(matrices), final=last)
        first, found = (given[0], True) if given else only_stationary(matrices.sum(0), last)
        first, start_fits = self._checked_start(first)
        valid &= sums_fit & found & start_fits
        assign(self, **vars(nan_unless(valid, self._with(start=first))))

    def _checked_start(self, start: Values) -> tuple[Values, Valid]:
        message = "start must give the empty word probability 1, not {value}"
        start, valid = rescaled(start, self.final, 1, (0,), message)
        length = max(1, longest_word(self.symbols, _CHECKED_WORDS))
        table = self.operators.values(start, self.final, length)
        message = "these matrices give the word {place} the negative probability {value}"
        return start, valid & require_all(table >= -SUM_TOLERANCE * table.max(), table, message)

    def _begin(self) -> Array:
        return self.start

    def _predict(self, state: Array) -> Array:
        raw = self._raw(state)
        return linalg.safe_log(raw / linalg.nonzero(raw.sum()))

    def _advance(self, state: Array, symbol: Array) -> Array:
        scale = linalg.safe_reciprocal(self._raw(state)[symbol])
        return self.operators.apply(state, symbol) * scale

    def _raw(self, state: Array) -> Array:
        emission = self.operators.closed(self.final)
        raw = matmul(emission, state)
        size = lax.stop_gradient(jnp.abs(state).max() * jnp.abs(emission).max())
        return jnp.where(raw <= _NOISE * linalg.epsilon(raw.dtype) * size, 0, raw)


def normalized_ghmm(matrices: Values, start: Values, final: Values) -> GHMM:
    """Return the GHMM nearest to estimated parts whose probabilities do not quite sum to 1."""
    shortfall = final - host_matmul(matrices.sum(0), final)
    matrices = matrices + shortfall[:, None] * final / (len(matrices) * (final**2).sum())
    start = start / (start * final).sum()
    return assign(object.__new__(GHMM), operators=Operators(matrices), start=start, final=final)

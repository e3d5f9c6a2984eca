"""Energy-based hidden Markov models."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import Valid, namespace, require_all
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import assign, checked_pytree
from rjax.processes.base import Process
from rjax.processes.checks import as_parameters, require_words
from rjax.processes.global_distribution import global_distribution
from rjax.processes.hmm import HMM
from rjax.processes.local_distribution import local_distribution
from rjax.processes.operators import Operators, Values
from rjax.processes.padding import checked_sequence, scan_tokens

_DISTRIBUTION_METHODS = ("sample", "log_prob", "next_token", "word_probabilities", "optimal_loss")


@checked_pytree
class EHMM:
    """An energy-based HMM: the logit of a word is z(w) = η Hʷ φ.

    It defines two distributions, which differ. Choose `local_distribution` or
    `global_distribution` to sample, or to get probabilities.

    Args:
        matrices: H, indexed [symbol, from, to].
        start: η.
        final: φ.

    Example:
        >>> import rjax
        >>> e = rjax.processes.EHMM([[[1.0]], [[2.0]]], [1.0], final=[1.0])
        >>> for p in (e.local_distribution(), e.global_distribution(2)):
        ...     print(f"{p.word_probabilities(1)[1]:.4f}")
        0.7311
        0.8598
    """

    operators: Operators
    start: Values
    final: Values

    def __init__(self, matrices: ArrayLike, start: ArrayLike, *, final: ArrayLike) -> None:
        if start is None or final is None:
            raise ValueError("an EHMM needs both start and final")
        parts, valid = as_parameters("matrices", matrices, start=start, final=final)
        entries, first, last = nan_unless(valid, parts)
        assign(self, operators=Operators(entries), start=first, final=last)

    @classmethod
    def from_hmm(cls, hmm: HMM) -> "EHMM":
        """Build the EHMM with z(w) = log P(w), so that both of its distributions are the HMM's.

        Args:
            hmm: It must be unifilar, emit every symbol from every state, and start in one state.

        Returns:
            An `EHMM` with one more dimension, which adds up the log-probabilities.
        """
        if not isinstance(hmm, HMM):
            raise ValueError(f"hmm must be an HMM, not {type(hmm).__name__}")
        xp, moves = namespace(hmm), hmm.transitions > 0
        counts = moves.sum(2)
        where = "[symbol, state] = {place}"
        valid = require_all(
            counts <= 1, counts, f"hmm is not unifilar: {where} has {{value}} moves"
        )
        valid &= require_all(counts > 0, counts, f"hmm lacks full support: {where} is impossible")
        starts = (hmm.start > 0).sum()
        valid &= require_all(starts == 1, starts, "hmm must start in one state, not in {value}")

        emission = hmm.transitions.sum(2, keepdims=True)
        logs = xp.log(xp.where(valid, emission, np.nan))
        total = np.eye(hmm.dimension + 1, dtype=logs.dtype)[-1]
        last_row = xp.broadcast_to(total, (hmm.symbols, 1, len(total)))
        matrices = xp.concatenate([xp.concatenate([moves, logs], 2), last_row], 1)
        return cls(matrices, xp.append(hmm.start, 0), final=total)

    @property
    def symbols(self) -> int:
        """The size of the vocabulary."""
        return self.operators.symbols

    @property
    def dimension(self) -> int:
        """The size of a predictive vector."""
        return self.operators.dimension

    @property
    def matrices(self) -> Values:
        """The matrices H, indexed [symbol, from, to]."""
        return self.operators.matrices()

    def __repr__(self) -> str:
        return f"EHMM({self.operators.describe()})"

    def __getattr__(self, name: str) -> None:
        hint = ": choose local_distribution() or global_distribution(length) first"
        raise AttributeError(f"EHMM has no {name!r}{hint if name in _DISTRIBUTION_METHODS else ''}")

    def logit(self, tokens: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
        """Compute the logit of a word.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            z(tokens).
        """
        return matmul(self.predictive_vectors(tokens, mask=mask)[-1], self.final)

    def next_logits(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None
    ) -> Float[Array, "length+1 symbols"]:
        """Compute the logit of each next symbol after each prefix.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            Logits, where row t is z(w x) for each symbol x, and w is the first t tokens.
        """
        return matmul(
            self.predictive_vectors(tokens, mask=mask), self.operators.closed(self.final).T
        )

    def predictive_vectors(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None
    ) -> Float[Array, "length+1 dimension"]:
        """Compute the predictive vector of each prefix.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            Vectors, where row t is η Hʷ for the first t tokens.
        """
        return _vectors(self, *checked_sequence(tokens, mask, self.symbols))

    def word_logits(self, length: int) -> Array:
        """Compute the logit of every word of one length.

        Args:
            length: The length of the words. There may be at most 2²⁴ of them.

        Returns:
            z(w), with an axis for each position.
        """
        return _word_logits(self, require_words(self.symbols, length))

    def local_distribution(self, *, phases: int = 1) -> Process:
        """Build the process that draws each token from softmaxₓ z(w x), as a causal network does.

        Args:
            phases: Above 1, the observer is not synchronised: the first 0 to `phases` − 1 tokens,
                each count as likely, go unseen. Predictive vectors are then posterior means.

        Returns:
            A `Process` over sequences of any length.
        """
        return local_distribution(self.operators, self.start, self.final, phases)

    def global_distribution(self, length: int) -> Process:
        """Build the process with P(w) ∝ exp z(w) over the words of one length.

        It costs V^length in time, once, and about its square root in memory.

        Args:
            length: The length of the words. There may be at most 2²⁸ of them.

        Returns:
            A `Process`, which takes shorter words as prefixes.
        """
        return global_distribution(self.operators, self.start, self.final, length)


@jax.jit
def _vectors(ehmm: EHMM, tokens: Array, mask: Array | None, valid: Valid) -> Array:
    def step(vector: Array, symbol: Array) -> tuple[Array, Array]:
        return ehmm.operators.apply(vector, symbol), vector

    last, vectors = scan_tokens(step, ehmm.start, tokens, mask)
    return nan_unless(valid, jnp.vstack([vectors, last]))


@jax.jit(static_argnums=1)
def _word_logits(ehmm: EHMM, length: int) -> Array:
    return ehmm.operators.values(ehmm.start, ehmm.final, length)

"""`Process`, the base class of all distributions over sequences."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rjax.inputs.arguments import Valid, checked_key, namespace, require_count
from rjax.numerics.backend import is_traced
from rjax.numerics.batches import map_batches
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.pytree import pytree, show
from rjax.processes.checks import longest_word, require_words
from rjax.processes.entropy import conditional_entropies, entropy
from rjax.processes.operators import Operators, Values
from rjax.processes.padding import checked_sequence

_BATCH_SEQUENCES, _MOST_POSITIONS = 512, 2**20
_QUICK_PREFIXES, _QUICK_WORDS, _QUICK_OPERATIONS = 2**16, 2**22, 2**32


@pytree
class Estimate:
    """A `value` and its `error` beyond rounding. `float()` gives the value."""

    value: Values
    error: Values

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        if np.shape(self.value) == () and not is_traced(self):
            return f"Estimate({self.value:.7g} ± {self.error:.2g})"
        return show("Estimate", value=self.value, error=self.error)


class Trace(NamedTuple):
    """The result of filtering a sequence of n tokens.

    Attributes:
        vectors: (n + 1, d), the predictive vector after each prefix: for an HMM, the belief.
        next_token: (n + 1, V), the distribution of the symbol that follows each prefix.
        log_probs: (n,), the log-probability of each token given its prefix; 0 at padding.
    """

    vectors: Array
    next_token: Array
    log_probs: Array

    @property
    def log_prob(self) -> Array:
        total = self.log_probs.sum(-1)
        return jnp.where(total == -jnp.inf, -jnp.inf, total)  # with no gradient


class Process(abc.ABC):
    """A distribution over sequences of the symbols 0 to `symbols` − 1.

    Methods take or give one sequence; batch them with `vmap`. After an impossible word, beliefs
    and next-token distributions are all zeros. A bad token that is traced gives NaN. With a `mask`,
    the row after a padded position repeats the row before it.

    Example:
        >>> import rjax
        >>> process = rjax.processes.golden_mean()
        >>> print(isinstance(process, rjax.processes.Process), process.symbols, process.dimension)
        True 2 2
    """

    operators: Operators

    @property
    def symbols(self) -> int:
        """The size of the vocabulary."""
        return self.operators.symbols

    @property
    def dimension(self) -> int:
        """The size of a predictive vector."""
        return self.operators.dimension

    @property
    def _step_cost(self) -> int:
        """The approximate number of operations that it takes to read one token."""
        return self.symbols * self.dimension + self.operators.entries[0].size

    @abc.abstractmethod
    def _trace(self, tokens: Array, mask: Array | None = None) -> Trace:
        """Filter checked tokens. The log-probabilities at padding may be anything."""

    @abc.abstractmethod
    def _sample(self, key: Array, length: int) -> Array: ...

    def _require_length(self, length: int) -> None:
        """Refuse a length that the process does not define, and a batch of processes."""
        require_count("symbols", self.symbols)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.operators.describe()})"

    def sample(self, key: Array, length: int) -> Int[Array, " length"]:
        """Draw one sequence exactly.

        Args:
            key: A JAX random key.
            length: The number of tokens.

        Returns:
            The tokens. Bad parameters that are traced give the token −1.
        """
        length = require_count("length", length, 0)
        self._require_length(length)
        return _checked(*_sample(self, checked_key(key), length))

    def filter(self, tokens: ArrayLike, *, mask: ArrayLike | None = None) -> Trace:
        """Compute predictive vectors, next-token distributions and log-probabilities in one pass.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            A `Trace`: `vectors`, `next_token`, and the `log_probs` of the tokens.
        """
        return self._read(tokens, mask, None)

    def log_prob(self, tokens: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
        """Compute the log-probability of a sequence.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            log P(tokens) in nats, and −inf for an impossible word.

        Example:
            >>> import rjax
            >>> process = rjax.processes.golden_mean()
            >>> print(f"{process.log_prob([1, 0, -100], mask=[1, 1, 0]):.4f}")  # log ⅓
            -1.0986
        """
        return self._read(tokens, mask, "log_prob")

    def next_token(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None
    ) -> Float[Array, "length+1 symbols"]:
        """Compute the distribution of the next symbol after each prefix.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            Probabilities, where row t follows the first t tokens.
        """
        return self._read(tokens, mask, "next_token")

    def predictive_vectors(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None
    ) -> Float[Array, "length+1 dimension"]:
        """Compute the predictive vector of each prefix: all that it says about the future.

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            Vectors, where row t follows the first t tokens.
        """
        return self._read(tokens, mask, "vectors")

    def predictive_basis(self) -> np.ndarray:
        """Return orthonormal columns for the part of a predictive vector that is worth probing for.

        For an HMM or a GHMM it is the identity. For an EHMM it leaves out what cancels in every
        softmax, such as a running total of logits; the parameters then cannot be traced.
        """
        return np.eye(self.dimension)

    def word_probabilities(self, length: int) -> Array:
        """Compute the probability of every word of one length.

        Args:
            length: The length of the words. There may be at most 2²⁴ of them.

        Returns:
            P(w), with an axis for each position.
        """
        self._require_length(require_words(self.symbols, length))
        return self._listed_words(length)

    def optimal_loss(
        self, length: int, *, samples: int | None = None, key: Array | None = None
    ) -> Estimate:
        """Compute the least cross-entropy that any model can have at each position, in nats.

        Args:
            length: The number of positions.
            samples: How many sequences to average over where words or beliefs are too many to list.
                None is 16,384, or fewer if that is slow.
            key: Draws those sequences. None is a fixed key.

        Returns:
            An `Estimate` whose entry t is the entropy of token t given those before it. The error
            is 0 for exact entries, and the standard error for sampled ones.
        """
        if require_count("length", length) > _MOST_POSITIONS:
            raise ValueError(f"length must be at most {_MOST_POSITIONS:,}, not {length:,}")
        self._require_length(length)
        exact = self._exact_losses(length)
        value, error = exact, 0 * exact
        if len(exact) < length:
            if samples is None:
                samples = max(256, min(2**14, _QUICK_OPERATIONS // (length * self._step_cost)))
            keys = jax.random.split(checked_key(key), require_count("samples", samples, 2))
            later = _sampled_losses(self, keys, length)
            xp = namespace(exact, later)
            value, error = (
                xp.concatenate([first, rest[len(exact) :]])
                for first, rest in zip((value, error), later, strict=True)
            )
        return Estimate(value, error)

    def _listed_words(self, length: int) -> Array:
        return _word_table(self, length)

    def _exact_losses(self, length: int) -> Values:
        """Return as many of the first entries of `optimal_loss` as are quick to list exactly."""
        prefixes = min(_QUICK_PREFIXES, 1 + _QUICK_OPERATIONS // self._step_cost)
        reach = min(
            longest_word(self.symbols, prefixes) + 1,
            longest_word(self.symbols, _QUICK_WORDS),
        )
        return _listed_losses(self, max(1, min(length, reach)))

    def _word_table(self, length: int) -> Array:
        if length == 0:
            return jnp.ones(())
        places = self.symbols ** np.arange(length - 1, dtype=np.int32)[::-1]

        def extend(index: Array) -> Array:
            trace = self._trace(index // places % self.symbols)
            return jnp.exp(trace.log_prob) * trace.next_token[-1]

        prefixes = jnp.arange(self.symbols ** (length - 1), dtype=jnp.int32)
        table = map_batches(jax.vmap(extend), prefixes, _BATCH_SEQUENCES)
        return table.reshape((self.symbols,) * length)

    def _read(self, tokens: ArrayLike, mask: ArrayLike | None, part: str | None) -> Any:
        checked, real, valid = checked_sequence(tokens, mask, self.symbols)
        if not is_traced(real):
            self._require_length(len(checked) if real is None else int(real.sum()))
        return _checked(*_read(self, checked, real, valid, part))


def _checked(result: Any, failed: Array) -> Any:
    if not is_traced(failed) and failed:
        raise ValueError(
            "the process has a bad parameter, or its vectors overflow on a sequence this long"
        )
    return result


@jax.jit(static_argnums=2)
def _sample(process: Process, key: Array, length: int) -> tuple[Array, Array]:
    tokens = lax.stop_gradient(process)._sample(key, length)
    return tokens, (tokens < 0).any()


@jax.jit(static_argnums=4)
def _read(
    process: Process, tokens: Array, mask: Array | None, valid: Valid, part: str | None
) -> tuple[Any, Array]:
    trace = process._trace(tokens, mask)
    if mask is not None:
        trace = trace._replace(log_probs=jnp.where(mask, trace.log_probs, 0))
    result = trace if part is None else getattr(trace, part)
    failed = jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)]).any()
    return nan_unless(valid, result), failed


@jax.jit(static_argnums=1)
def _word_table(process: Process, length: int) -> Array:
    return process._word_table(length)


@jax.jit(static_argnums=1)
def _listed_losses(process: Process, length: int) -> Array:
    return conditional_entropies(process._word_table(length))


@jax.jit(static_argnums=2)
def _sampled_losses(process: Process, keys: Array, length: int) -> tuple[Array, Array]:
    def entropies(key: Array) -> Array:
        trace = process._trace(lax.stop_gradient(process)._sample(key, length - 1))
        logs = jnp.cumsum(jnp.pad(trace.log_probs, (1, 0)))
        # This factor is 1, but its gradient accounts for the change in what is drawn.
        return entropy(trace.next_token) * jnp.exp(logs - lax.stop_gradient(logs))

    losses = map_batches(jax.vmap(entropies), keys, _BATCH_SEQUENCES)
    return losses.mean(0), lax.stop_gradient(losses).std(0, ddof=1) * len(keys) ** -0.5

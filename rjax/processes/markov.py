"""The base class of HMMs and generalised HMMs, for which P(w) = η Tʷ φ."""

import abc
from typing import Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import Valid, require_concrete, require_count
from rjax.numerics.backend import is_traced
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import host_matmul
from rjax.numerics.pytree import assign
from rjax.processes import information
from rjax.processes.base import Estimate, Process
from rjax.processes.checks import as_parameters, require_words
from rjax.processes.components import Component, components
from rjax.processes.information import Measured
from rjax.processes.mixed_states import (
    DEEPEST,
    MOST_BELIEFS,
    Machine,
    MixedStates,
    explore,
    projections,
)
from rjax.processes.operators import Operators, Values
from rjax.processes.stationary import long_run


class Markov(Process):
    """The base class of `HMM` and `GHMM`: P(w) = η Tʷ φ, with η the `start` and φ the `final`."""

    operators: Operators
    start: Values
    final: Values

    @property
    def transitions(self) -> Values:
        """The matrices, indexed [symbol, from, to]."""
        return self.operators.matrices()

    @property
    def stationary(self) -> Values:
        """The mean state in the long run, from this process's start."""
        self._require_length(0)
        process = self if is_traced(self) else jax.tree.map(np.asarray, self)
        return host_matmul(process.start, long_run(process.operators.total(), process.final))

    def starting_from(self, start: ArrayLike) -> Self:
        """Copy the process with another start.

        Args:
            start: The distribution of the first state; for a GHMM, a vector η with η φ = 1.

        Returns:
            A process of the same class, with the same transitions.
        """
        (_, start), valid = as_parameters("transitions", self.transitions, start=start)
        start, fits = self._checked_start(start)
        return nan_unless(valid & fits, self._with(start=start))

    def beliefs(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None
    ) -> Float[Array, "length+1 states"]:
        """Compute the belief after each prefix: for an HMM, P(state | prefix).

        Args:
            tokens: One sequence, (length,).
            mask: (length,), false at padding, which is skipped whatever its id.

        Returns:
            Beliefs, where row t is η Tʷ / η Tʷ φ for the first t tokens.

        Example:
            >>> import numpy as np, rjax
            >>> beliefs = rjax.processes.golden_mean().beliefs([1, -100, 0], mask=[1, 0, 1])
            >>> print(np.asarray(beliefs)[1:].tolist())
            [[0.0, 1.0], [0.0, 1.0], [1.0, 0.0]]
        """
        return self.predictive_vectors(tokens, mask=mask)

    def window_factors(self, past: int, future: int) -> tuple[Values, Values, Values]:
        """Factor the joint distribution of a past window and a future window.

        Args:
            past, future: The lengths p and f of the windows.

        Returns:
            A (Vᵖ, d), T (d, d) and B (d, Vᶠ), where A Tᵍ B is P(past, g unseen symbols, future).
        """
        return (
            self.operators.forward(self.start, require_words(self.symbols, past)),
            self.operators.total(),
            self.operators.backward(self.final, require_words(self.symbols, future)),
        )

    def mixed_states(self, *, depth: int | None = None, limit: int = MOST_BELIEFS) -> MixedStates:
        """List the beliefs that words reach from the start.

        Beliefs within 4e-11 count as one, or within 2e-5 if the parameters are float32. Their
        number depends on the parameters, so those cannot be traced.

        Args:
            depth: The longest word to follow. None follows words until no belief is new.
            limit: The most beliefs to list. More raise a `ValueError`.

        Returns:
            `MixedStates`: the `beliefs`, with their next-token distributions and successors.
        """
        reach = DEEPEST if depth is None else require_count("depth", depth, 0)
        machine, limit = self._machine("mixed_states"), require_count("limit", limit)
        states = explore(
            machine, _wide(self.start)[None], projections(self.dimension), reach, limit
        )
        if not states.complete and (depth is None or states.depths[-1] < depth):
            raise ValueError(
                f"the beliefs do not end: there are {len(states.beliefs):,} by depth "
                f"{states.depths[-1]}, and the limit is {limit:,}; give a depth of at most that"
            )
        return states

    def entropy_rate(self) -> Estimate:
        """Compute the entropy of a symbol given an endless past.

        Returns:
            An `Estimate` in bits. For an HMM the error is a bound. Traced parameters get a wider
            one, from shorter words; if it exceeds 0.001, the gradient is NaN.

        Example:
            >>> import rjax
            >>> print(f"{rjax.processes.even().entropy_rate().value:.4f}")
            0.6667
        """
        if is_traced(self):
            return information.in_bits(*self._traced_rate_and_excess()[0])
        return information.entropy_rate(self._components("entropy_rate"))

    def excess_entropy(self) -> Estimate:
        """Compute the mutual information of the endless past and the endless future.

        Returns:
            An `Estimate` in bits, whose error is no bound. Traced, it is as for `entropy_rate`.

        Example:
            >>> import rjax
            >>> print(f"{rjax.processes.z1r().excess_entropy().value:.3f}")  # one of three phases
            1.585
        """
        if is_traced(self):
            return information.in_bits(*self._traced_rate_and_excess()[1])
        return information.excess_entropy(self._components("excess_entropy"))

    def statistical_complexity(self) -> Estimate:
        """Compute the entropy of the causal states. The parameters cannot be traced.

        Returns:
            An `Estimate` in bits; inf if the states form a fractal, as for Mess3. The error is inf
            if they are endless, and the process forgets too slowly for their entropy to settle.

        Example:
            >>> import numpy as np, rjax
            >>> coins = [[0.5, 0.5], [0.2, 0.8]]  # one is picked, once
            >>> process = rjax.processes.HMM.from_emissions(np.eye(2), coins, [0.5, 0.5])
            >>> print(process.statistical_complexity())
            Estimate(1 ± 0)
        """
        return information.complexity(self._components("statistical_complexity"))

    def _components(self, caller: str) -> list[Component]:
        machine = self._machine(caller)
        # A GHMM keeps its dtype, which tells `long_run` how much of it is rounding.
        wide = jax.tree.map(_wide, self) if machine.has_states else self
        return components(machine, _wide(wide.stationary))

    def _traced_rate_and_excess(self) -> tuple[Measured, Measured]:
        upper = Process._exact_losses(self._with(start=self.stationary), DEEPEST)
        return information.rate_and_excess(upper, None, None)

    def _exact_losses(self, length: int) -> Values:
        if is_traced(self):
            return super()._exact_losses(length)
        return information.losses(self._machine(), _wide(self.start)[None], np.ones(1), length)

    def _machine(self, caller: str = "") -> Machine:
        require_concrete(caller, self.start)
        matrices, tolerance = self.operators.on_host(caller)
        return Machine(matrices, _wide(self.final), tolerance)

    @abc.abstractmethod
    def _checked_start(self, start: Values) -> tuple[Values, Valid]:
        """Return `start` with any rounding mended, and whether it is valid."""

    def _with(self, **fields: Values) -> Self:
        """Return a copy with these fields replaced, without checks."""
        return assign(object.__new__(type(self)), **vars(self) | fields)


def _wide(values: Values) -> np.ndarray:
    return np.asarray(values, np.float64)

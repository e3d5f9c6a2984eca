"""The results of `past_future` and `decay`."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from rjax.mechanics.windows import encode
from rjax.numerics import linalg
from rjax.numerics.pytree import pytree, show, showing, static
from rjax.routing.results import CCA
from rjax.solvers.interface import information
from rjax.stats.evidence import SIGNIFICANCE

_NOISE = 256  # in units of ε: how far an exact σ may be from 0 or 1 by rounding alone


@pytree
class PastFuture:
    """The modes that the past and the future share.

    Attributes:
        pair: The `cca` of the windows; `a` is the past.
        pasts, weights: The past windows: all of a series's, or each word and its probability.
        held_out, p_values: For a series, each mode's correlation on the half not fitted.
        mutual_information: For a process, Shannon's, between the two windows, in bits. It rises to
            the excess entropy as they grow.
        alphabet: The symbols of a series, if `pasts` holds places in this list instead.
    """

    pair: CCA
    pasts: Any
    weights: Any
    held_out: Float[Array, " k"] | None = None
    p_values: Float[Array, " k"] | None = None
    mutual_information: Float[Array, ""] | None = None
    alphabet: tuple | None = static(default=None)

    def __repr__(self) -> str:
        names = ("sigma", "held_out", "p_values", "mutual_information", "converged")
        fields = {name: getattr(self, name) for name in names}
        return show("PastFuture", **{n: v for n, v in fields.items() if v is not None})

    @property
    def sigma(self) -> Float[Array, " k"]:
        """The canonical correlations; for a series, in-sample."""
        return self.pair.correlations

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.pair.converged

    @property
    def strengths(self) -> Float[Array, " k"]:
        """The trusted correlations: an exact σ, or a held-out one with p ≤ 0.05; else 0."""
        if self.held_out is None or self.p_values is None:
            return jnp.where(self.sigma <= self._noise, 0, self.sigma)
        real = (self.p_values <= SIGNIFICANCE) & (self.held_out > 0)
        return jnp.where(real, self.held_out, 0 * self.sigma)

    @property
    def kernel_information(self) -> Float[Array, ""]:
        """The kernel information in bits: −½ Σ log₂(1 − s²) over the k `strengths`.

        For Gaussian windows it is their mutual information. Otherwise it is not the excess
        entropy, and bounds it on neither side.
        """
        return information(self.strengths, self._noise)

    def complexity(self, *, least_strength: float = 0.0) -> Int[Array, ""]:
        """Count the modes that the past and the future share: the kernel complexity.

        Args:
            least_strength: Only `strengths` above this count.

        Returns:
            The number of modes. If it is k, there may be more, so raise k.
        """
        return (self.strengths > least_strength).sum(-1)

    def states(self, pasts: Any = None) -> Float[Array, "n k"]:
        """Map past windows to kernel causal states: the expected future modes after each.

        Args:
            pasts: One window in each row. None is `self.pasts`.

        Returns:
            A point for each window. Pasts that predict alike get the same point.
        """
        if pasts is None:
            pasts = self.pasts
        elif self.alphabet is not None:
            pasts = encode(np.array(self.alphabet), pasts)
        return self.strengths * cast(Array, self.pair.scores(a=pasts).a)

    @property
    def _noise(self) -> float:
        return _NOISE * linalg.epsilon(self.sigma.dtype)


@pytree
class Decay:
    """The spectrum of the past and the future at each of `gaps`, with fields as in `PastFuture`.

    `rates` has the factor by which each mode's strength falls with one more step of gap, fitted
    where it is above 0; NaN if that is at fewer than two gaps. Modes are matched only by rank.
    """

    gaps: Int[Array, " gaps"]
    sigma: Float[Array, "gaps k"]
    held_out: Float[Array, "gaps k"] | None
    p_values: Float[Array, "gaps k"] | None
    converged: Bool[Array, " gaps"]
    rates: Float[Array, " k"]

    __repr__ = showing("gaps", "sigma", "rates")

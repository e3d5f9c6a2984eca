"""Discrete causal states, by clustering pasts that predict alike."""

from typing import NamedTuple

import numpy as np

from rjax.inputs.arguments import require_scalar
from rjax.mechanics.results import PastFuture
from rjax.numerics.backend import is_traced
from rjax.numerics.pytree import show

_EXACT_TOLERANCE, _SAMPLED_TOLERANCE = 1e-3, 0.2
_MOST_STATES = 4096


class CausalStates(NamedTuple):
    """Causal states, in falling order of probability.

    Attributes:
        labels: The state of each row of the spectrum's `pasts`; −1 for an impossible one.
        centers: (states, k), in the coordinates of `PastFuture.states`.
        probabilities: (states,).
    """

    labels: np.ndarray
    centers: np.ndarray
    probabilities: np.ndarray

    def __repr__(self) -> str:
        return show("CausalStates", probabilities=self.probabilities, entropy=self.entropy)

    @property
    def entropy(self) -> float:
        """The entropy of the states in bits: the statistical complexity that these windows show."""
        return float(0 - self.probabilities @ np.log2(self.probabilities))


def causal_states(spectrum: PastFuture, *, tolerance: float | None = None) -> CausalStates:
    """Cluster pasts into causal states, joining each to a likelier past that predicts alike.

    Args:
        spectrum: One result of `past_future`. It cannot be traced, since the number of states
            depends on its values.
        tolerance: The distance within which predictions are joined, in standard deviations of a
            future mode. None is 0.001 for a process and 0.2 for a series.

    Returns:
        `CausalStates`: a label for each past, and the states' `centers` and `probabilities`.

    Example:
        >>> import rjax
        >>> spectrum = rjax.mechanics.past_future(rjax.processes.golden_mean())
        >>> states = rjax.mechanics.causal_states(spectrum)
        >>> print(states.probabilities.round(3), f"{states.entropy:.3f}")
        [0.667 0.333] 0.918
    """
    if not isinstance(spectrum, PastFuture) or is_traced(spectrum) or spectrum.sigma.ndim != 1:
        raise ValueError("spectrum must be one result of past_future, outside jit, vmap and grad")
    exact = spectrum.weights is not None
    if tolerance is None:
        tolerance = _EXACT_TOLERANCE if exact else _SAMPLED_TOLERANCE
    require_scalar("tolerance", tolerance)
    points, inverse = np.unique(np.asarray(spectrum.states()), axis=0, return_inverse=True)
    weights = np.bincount(inverse, spectrum.weights) / (1 if exact else len(inverse))

    labels, waiting, count = np.full(len(points), -1), np.argsort(-weights, kind="stable"), 0
    waiting = waiting[weights[waiting] > 0]
    while len(waiting):
        if count == _MOST_STATES:
            raise ValueError(f"there are over {_MOST_STATES:,} states; raise the tolerance")
        near = np.linalg.norm(points[waiting] - points[waiting[0]], axis=1) <= tolerance
        labels[waiting[near]], waiting, count = count, waiting[~near], count + 1

    seen = labels >= 0
    probabilities, sums = (
        np.bincount(labels[seen], weights[seen]),
        np.zeros((count, points.shape[1])),
    )
    np.add.at(sums, labels[seen], weights[seen, None] * points[seen])
    order = np.argsort(-probabilities, kind="stable")
    by_past = np.append(np.argsort(order), -1)[labels[inverse]]
    if exact:
        by_past = np.where(np.asarray(spectrum.weights) > 0, by_past, -1)
    return CausalStates(by_past, (sums / probabilities[:, None])[order], probabilities[order])

"""Entropy rate, excess entropy and statistical complexity, in bits."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from rjax.numerics.arguments import namespace
from rjax.processes.base import Estimate, entropy
from rjax.processes.mixed_states import (
    DEEPEST,
    MOST_BELIEFS,
    Machine,
    MixedStates,
    explore,
    identify,
    occupancies,
    projections,
)
from rjax.processes.operators import Values

_BIT = math.log(2)
_SETTLED = 1e-14
_MOST_STEPS, _MOST_WORK = 100_000, 2e9
_STILL_GROWING = 0.01


def losses(machine: Machine, roots: np.ndarray, weights: np.ndarray, length: int) -> np.ndarray:
    """The entropy of each token given those before it and the root, as far as is exactly known."""
    states = explore(machine, roots, projections(roots.shape[1]), length - 1, MOST_BELIEFS)
    entropies = entropy(states.next_token)
    steps = itertools.islice(occupancies(states, weights), length)
    return np.array([occupancy @ entropies for occupancy in steps])


def settled_losses(machine: Machine, roots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`losses`, until they stop changing or no more beliefs can be listed."""
    states = explore(machine, roots, projections(roots.shape[1]), DEEPEST, MOST_BELIEFS)
    entropies = entropy(states.next_token)
    return np.array([occupancy @ entropies for occupancy in _until_settled(states, weights)])


def rate_and_excess(upper: Values, lower: Values | None) -> tuple[Estimate, Estimate]:
    """From the losses of an observer, and of one who is also told the first hidden state.

    The two close in on the entropy rate from either side. A generalised HMM has no hidden state
    to tell, so there the last half of the fall stands in for the gap.
    """
    xp, count = namespace(upper, lower), len(upper)
    if lower is None:
        rate = upper[-1]
        gap = error = abs(upper[(count - 1) // 2] - rate)
    else:
        gap = xp.maximum(upper[-1] - lower[-1], 0)
        rate, error = upper[-1] - gap / 2, gap / 2
    # What is left of the sum, if the gap goes on closing as fast as it has so far.
    tiny = np.finfo(upper.dtype).eps
    closed = xp.log((abs(upper[0] - rate) + gap + tiny) / (gap + tiny))
    tail = gap * count / xp.maximum(closed, tiny)
    excess = Estimate((upper - rate).sum() / _BIT, (count * error + tail) / _BIT)
    return Estimate(rate / _BIT, error / _BIT), excess


def complexity(machine: Machine, stationary: np.ndarray) -> Estimate:
    """The entropy of the beliefs in the long run, with those that predict alike taken as one."""
    basis = _observable_basis(machine)
    directions = basis @ projections(basis.shape[1])
    states = explore(machine, stationary[None], directions, DEEPEST, MOST_BELIEFS)
    before = last = np.ones(1)
    for occupancy in _until_settled(states, np.ones(1)):
        before, last = last, occupancy
    # Infinitely many beliefs show as an entropy that grows with time, or with the resolution.
    keys = states.beliefs @ directions
    coarse = identify(keys, keys[:1], 100 * machine.tolerance)[0]
    value = entropy(last)
    error = abs(value - entropy(before)) + abs(value - entropy(np.bincount(coarse, last)))
    if error > _STILL_GROWING:
        return Estimate(np.float64(np.inf), np.float64(np.inf))
    return Estimate(value / _BIT, error / _BIT)


def _until_settled(states: MixedStates, weights: np.ndarray) -> Iterator[np.ndarray]:
    steps = int(min(_MOST_STEPS, _MOST_WORK / states.successors.size))
    before = np.inf
    for occupancy in itertools.islice(occupancies(states, weights), steps):
        yield occupancy
        if np.abs(occupancy - before).sum() < _SETTLED:
            yield occupancy
            return
        before = occupancy


def _observable_basis(machine: Machine) -> np.ndarray:
    """Orthonormal columns that span every Mʷ φ: the directions in which beliefs matter."""
    basis = newest = machine.final[:, None] / np.linalg.norm(machine.final)
    while newest.size and basis.shape[1] < len(basis):
        images = np.hstack(list(machine.matrices @ newest))
        images -= basis @ (basis.T @ images)
        vectors, values, _ = np.linalg.svd(images, full_matrices=False)
        newest = vectors[:, values > machine.tolerance]
        basis = np.linalg.qr(np.hstack([basis, newest]))[0]
    return basis

"""Entropy rate, excess entropy and statistical complexity, in bits."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from jax import lax

from rjax.inputs.arguments import namespace
from rjax.numerics.backend import is_traced, nan_gradient_unless
from rjax.processes.base import Estimate
from rjax.processes.entropy import entropy
from rjax.processes.mixed_states import (
    DEEPEST,
    MOST_BELIEFS,
    Machine,
    MixedStates,
    explore,
    identify,
    moves,
    occupancies,
    projections,
)
from rjax.processes.operators import Values, invariant_span
from rjax.processes.stationary import long_run

_BIT = math.log(2)
_SETTLED, _MERGING_NOISE = 1e-14, 1e-10
_MOST_STEPS, _MOST_WORK = 100_000, 2e9
_MOST_SQUARED = 512
_STILL_GROWING, _ROUGH, _TINY = 0.01, 0.001, 1e-30


def losses(machine: Machine, roots: np.ndarray, weights: np.ndarray, length: int) -> np.ndarray:
    """Return each token's entropy given its prefix and the root, while beliefs can be listed."""
    states = explore(machine, roots, projections(roots.shape[1]), length - 1, MOST_BELIEFS)
    entropies = entropy(states.next_token)
    steps = itertools.islice(occupancies(states, weights), length)
    return np.array([occupancy @ entropies for occupancy in steps])


def settled_losses(machine: Machine, roots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `losses` until they stop changing or no more beliefs can be listed."""
    states = explore(machine, roots, projections(roots.shape[1]), DEEPEST, MOST_BELIEFS)
    entropies = entropy(states.next_token)
    return np.array([occupancy @ entropies for occupancy in _until_settled(states, weights)])


def rate_and_excess(
    upper: Values, lower: Values | None, stationary: Values
) -> tuple[Estimate, Estimate]:
    """Estimate the entropy rate and the excess entropy from losses by position.

    `upper` has an observer's losses, and `lower` those of one who is also told the first hidden
    state. They close in on the entropy rate from either side. A generalised HMM has no hidden
    state, so there the error is the remaining fall of `upper`, extrapolated from its last steps.
    """
    xp, count = namespace(upper, lower), len(upper)

    def unsettled(step: int) -> Values:
        if lower is None:
            return abs(upper[max(step - 2, 0)] - upper[step]) / 2
        return xp.maximum(upper[step] - lower[min(step, len(lower) - 1)], 0)

    # The steps in which that falls by a factor of e, if it goes on half as fast as it did of late.
    late, early = unsettled(count - 1), unsettled(count // 2)
    patience = count / xp.maximum(xp.log((early + _TINY) / (late + _TINY)), 1e-4)
    noise = max(8 * np.finfo(upper.dtype).eps, _MERGING_NOISE) * upper[0]
    patience = xp.where(late > noise, patience, 0)
    if lower is None:
        rate = upper[-1]
        gap = error = xp.minimum(late * patience, rate)
    else:
        gap = xp.maximum(upper[-1] - lower[-1], 0)
        rate, error = upper[-1] - gap / 2, gap / 2
    excess, excess_error = (upper - rate).sum(), count * error + patience * gap
    if lower is not None:  # all that the past tells of the future passes through the state
        excess_error = xp.minimum(excess_error, xp.maximum(excess, entropy(stationary) - excess))
    return _in_bits(rate, error), _in_bits(excess, excess_error)


def complexity(machine: Machine, stationary: np.ndarray) -> Estimate:
    """Return the long-run entropy of the beliefs, merging those that predict alike."""
    basis = invariant_span(machine.matrices, machine.final[:, None], machine.tolerance)
    directions = basis @ projections(basis.shape[1])
    states = explore(machine, stationary[None], directions, DEEPEST, MOST_BELIEFS)
    last, change = _long_run_occupancy(states)
    if states.depths[-1] == DEEPEST:
        return _in_bits(entropy(last), change if change < _STILL_GROWING else np.inf)

    # Infinitely many beliefs show as an entropy that grows with time, or with the resolution.
    keys = states.beliefs @ directions
    fine, coarse = (
        entropy(np.bincount(identify(keys, keys[:1], machine.tolerance**0.5 / finer)[0], last))
        for finer in (30, 1)
    )
    if abs(fine - coarse) > _STILL_GROWING or (change > _STILL_GROWING and not states.complete):
        return _in_bits(np.inf, np.inf)
    return _in_bits(fine, abs(fine - coarse) + change if change < _STILL_GROWING else np.inf)


def _long_run_occupancy(states: MixedStates) -> tuple[np.ndarray, float]:
    """Return each belief's long-run probability, and the late change in entropy if unsettled."""
    count = len(states.beliefs)
    if states.complete and count <= _MOST_SQUARED:
        return long_run(moves(states).toarray().T, np.ones(count))[0], 0.0
    entropies, before, last = [], np.zeros(count), np.zeros(count)
    for occupancy in _until_settled(states, np.ones(1)):
        entropies.append(entropy(occupancy))
        before, last = last, occupancy
    settled = len(entropies) > 1 and before is last
    return last, 0.0 if settled else abs(entropies[-1] - entropies[(len(entropies) - 1) // 2])


def _until_settled(states: MixedStates, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `occupancies` up to a work limit, and repeat the last one if they have settled."""
    steps = int(min(_MOST_STEPS, _MOST_WORK / states.successors.size))
    before = np.inf
    for occupancy in itertools.islice(occupancies(states, weights), steps):
        yield occupancy
        if np.abs(occupancy - before).sum() < _SETTLED:
            yield occupancy
            return
        before = occupancy


def _in_bits(value: Values, error: Values) -> Estimate:
    if is_traced(value):
        # The slope of a sum that was cut short can have the wrong sign.
        error = lax.stop_gradient(error)
        value = nan_gradient_unless(error < _ROUGH * _BIT, value)
    return Estimate(value / _BIT, error / _BIT)

"""Entropy rate, excess entropy and statistical complexity, in bits."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import lax

from rjax.inputs.arguments import namespace
from rjax.numerics.backend import is_traced
from rjax.numerics.derivatives import nan_gradient_unless
from rjax.processes.base import Estimate
from rjax.processes.components import Component
from rjax.processes.entropy import entropy
from rjax.processes.epsilon_machine import EpsilonMachine, causal_states, shared_information
from rjax.processes.mixed_states import (
    DEEPEST,
    MOST_BELIEFS,
    Machine,
    MixedStates,
    explore,
    identify,
    merge_errors,
    moves,
    occupancies,
    projections,
)
from rjax.processes.operators import Values, invariant_span
from rjax.processes.stationary import long_run

# A value and its error, in nats.
Measured = tuple[Values, Values]

_BIT = math.log(2)
_SETTLED, _MERGING_NOISE = 1e-14, 1e-10
_MOST_STEPS, _MOST_WORK = 100_000, 2e9
_MOST_SQUARED = 512
_SHORT_LIST, _BOUNDS_MEET = (64, 4096), 1e-12
_STILL_GROWING, _ROUGH, _TINY = 0.01, 0.001, 1e-30


def losses(machine: Machine, roots: np.ndarray, weights: np.ndarray, length: int) -> np.ndarray:
    """Return each token's entropy given its prefix and the root, while beliefs can be listed."""
    states = explore(machine, roots, projections(roots.shape[1]), length - 1, MOST_BELIEFS)
    entropies = entropy(states.next_token)
    steps = itertools.islice(occupancies(states, weights), length)
    return np.array([occupancy @ entropies for occupancy in steps])


def _settled_losses(
    machine: Machine, roots: np.ndarray, weights: np.ndarray, depth: int, limit: int
) -> np.ndarray:
    """Return `losses` until they stop changing or no more beliefs can be listed."""
    states = explore(machine, roots, projections(roots.shape[1]), depth, limit)
    entropies = entropy(states.next_token)
    return np.array([occupancy @ entropies for occupancy in _until_settled(states, weights)])


def entropy_rate(parts: list[Component]) -> Estimate:
    """Return the mean of the components' entropy rates."""

    def measure(part: Component) -> Measured:
        rate = _exact_rate(causal_states(part))
        return _from_listed_beliefs(part, None)[0] if rate is None else (rate, 0.0)

    return _mixture(parts, measure, with_choice=False)


def excess_entropy(parts: list[Component]) -> Estimate:
    """Return the mean of the components' excess entropies, plus the entropy of their choice."""

    def measure(part: Component) -> Measured:
        states = causal_states(part)
        shared = states and shared_information(states, part)
        return _from_listed_beliefs(part, _exact_rate(states))[1] if shared is None else (shared, 0)

    return _mixture(parts, measure, with_choice=True)


def complexity(parts: list[Component]) -> Estimate:
    """Return the mean of the components' complexities, plus the entropy of their choice."""

    def measure(part: Component) -> Measured:
        states = causal_states(part)
        return _listed_complexity(part) if states is None else (entropy(states.probabilities), 0.0)

    return _mixture(parts, measure, with_choice=True)


def rate_and_excess(
    upper: Values,
    lower: Values | None,
    stationary: Values | None,
    *,
    told: Values = 0,
    exact: Any = False,
) -> tuple[Measured, Measured]:
    """Estimate the entropy rate and the excess entropy from losses by position.

    `upper` has the losses of an observer who was `told` so many nats, about the component and the
    phase. `lower` has those of one who is told the first hidden state. They close in on the entropy
    rate from either side, unless `lower` is `exact` already. A generalised HMM has no hidden state,
    so there the error is the remaining fall of `upper`, extrapolated from its last steps.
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
        error = xp.where(exact, 0, gap / 2)
        rate = xp.where(exact, lower[-1], upper[-1] - gap / 2)
    excess, excess_error = told + (upper - rate).sum(), count * error + patience * gap
    if stationary is not None:  # all that the past tells of the future passes through the state
        excess_error = xp.minimum(excess_error, xp.maximum(excess, entropy(stationary) - excess))
    return (rate, error), (excess, excess_error)


def _mixture(
    parts: list[Component], measure: Callable[[Component], Measured], *, with_choice: bool
) -> Estimate:
    weights = np.array([part.weight for part in parts])
    value, error = weights @ np.array([measure(part) for part in parts])
    return in_bits(value + with_choice * entropy(weights / weights.sum()), error)


def _exact_rate(states: EpsilonMachine | None) -> float | None:
    return None if states is None else states.probabilities @ entropy(states.next_token)


def _from_listed_beliefs(part: Component, rate: float | None) -> tuple[Measured, Measured]:
    """Return `rate_and_excess` of one component, whose `rate` may be known."""
    machine, period = part.machine, len(part.phases)
    states = part.stationary if machine.has_states else None

    def within(depth: int, limit: int) -> tuple[Measured, Measured]:
        upper = _settled_losses(machine, part.phases, np.full(period, 1 / period), depth, limit)
        lower = None if rate is None else np.array([rate])
        if lower is None and states is not None:
            lower = _settled_losses(machine, np.eye(len(states)), states, depth, limit)
        return rate_and_excess(upper, lower, states, told=math.log(period), exact=rate is not None)

    # An HMM's bounds often meet early, and then nothing more is to be learned.
    if states is not None and (found := within(*_SHORT_LIST))[1][1] < _BOUNDS_MEET:
        return found
    return within(DEEPEST, MOST_BELIEFS)


def _listed_complexity(part: Component) -> Measured:
    """Return the long-run entropy of the beliefs, merging those that predict alike."""
    machine = part.machine
    basis = invariant_span(machine.matrices, machine.final[:, None], machine.tolerance)
    directions = basis @ projections(basis.shape[1])
    states = explore(machine, part.phases, directions, DEEPEST, MOST_BELIEFS)
    last, change = _long_run_occupancy(states, len(part.phases))
    if states.depths[-1] == DEEPEST:
        return entropy(last), change if change < _STILL_GROWING else np.inf

    # Infinitely many beliefs show as an entropy that grows with time, or with the resolution.
    keys = states.beliefs @ directions
    if states.complete and (unfolded := _with_converging_runs(states, last, directions, machine)):
        return unfolded[0], unfolded[1] + change
    fine, coarse = (
        entropy(np.bincount(identify(keys, keys[:1], machine.tolerance**0.5 / finer)[0], last))
        for finer in (30, 1)
    )
    growth = entropy(last) - coarse if states.complete else change
    if max(abs(fine - coarse), growth) > _STILL_GROWING:
        return np.inf, np.inf
    return fine, abs(fine - coarse) + change if change < _STILL_GROWING else np.inf


def _with_converging_runs(
    states: MixedStates, chances: np.ndarray, directions: np.ndarray, machine: Machine
) -> Measured | None:
    """Return the entropy of countably many states, some of which converge too fast to list.

    A belief that is all but equal to another stands for every word that leads to it from the last
    distinct one, as after a run of 0s in SNS. Return None if there are not both kinds of belief.
    """
    from scipy.spatial import KDTree

    live, keys = np.flatnonzero(chances > _SETTLED), states.beliefs @ directions
    nearest = np.asarray(KDTree(keys[live]).query(keys[live], k=2, p=np.inf)[0])[:, 1]
    blurred, sharp = (live[(nearest < machine.tolerance**0.5) == near] for near in (True, False))
    if not 0 < len(blurred) <= _MOST_SQUARED or chances[sharp].sum() < _ROUGH:
        return None
    if merge_errors(machine, states, live, directions)[sharp].max() > machine.tolerance / 100:
        return None  # these are not single beliefs either, but specks of a fractal
    step = moves(states)[blurred]
    entering, inner = step[:, sharp] @ chances[sharp], step[:, blurred].toarray().T
    # The mean number of blurred steps from each belief on, all of which recall the way there.
    lasting = np.linalg.solve(np.eye(len(blurred)) - inner, np.ones(len(blurred)))
    surprise = entropy(entering[:, None]) + chances[blurred] @ entropy(inner[..., None])
    value = entropy(chances[sharp]) + surprise @ lasting
    # Where runs branch, two may lead to one state, and the listed beliefs are the lower bound.
    doubt = max(value - entropy(chances), 0) / 2 if ((inner > 0).sum(1) > 1).any() else 0.0
    return value - doubt, doubt


def _long_run_occupancy(states: MixedStates, roots: int) -> tuple[np.ndarray, float]:
    """Return each belief's long-run probability, and the late change in entropy if unsettled."""
    count = len(states.beliefs)
    if states.complete and count <= _MOST_SQUARED:
        return long_run(moves(states).toarray().T, np.ones(count))[0], 0.0
    entropies, before, last = [], np.zeros(count), np.zeros(count)
    for occupancy in _until_settled(states, np.full(roots, 1 / roots)):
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


def in_bits(value: Values, error: Values) -> Estimate:
    if is_traced(value):
        # The slope of a sum that was cut short can have the wrong sign.
        error = lax.stop_gradient(error)
        value = nan_gradient_unless(error < _ROUGH * _BIT, value)
    return Estimate(value / _BIT, error / _BIT)

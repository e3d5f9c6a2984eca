"""The causal states of an ergodic process, where they are few.

Beliefs from the stationary state may approach them without ever arriving. From one causal state,
though, words lead only to the others, so the search is for one to start from.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rjax.processes.components import Component
from rjax.processes.entropy import entropy
from rjax.processes.mixed_states import (
    Machine,
    MixedStates,
    explore,
    identify,
    merge_errors,
    moves,
    projections,
)
from rjax.processes.stationary import long_run

_MOST_STATES, _DEEPEST = 512, 64  # beyond those of the presentation itself
_WORDS, _LONGEST_WORD, _SQUARINGS = 24, 12, 30


class EpsilonMachine(NamedTuple):
    """The causal states' `next_token` (n, V), `successors` (n, V) and `probabilities` (n,).

    `beliefs` has one of each state's beliefs, in the presentation that was searched.
    """

    beliefs: np.ndarray
    next_token: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray


def causal_states(component: Component) -> EpsilonMachine | None:
    """Return the classes of pasts that predict alike, or None if no short list was found."""
    return _search(component.machine, component.phases, len(component.phases))


def shared_information(forward: EpsilonMachine, component: Component) -> float | None:
    """Return the excess entropy in nats, if the process run backwards has few causal states too.

    It is the mutual information of the two kinds of state.
    """
    chances, (count, symbols) = forward.probabilities, forward.next_token.shape
    sources, emitted = np.nonzero(forward.successors >= 0)
    targets, matrices = forward.successors[sources, emitted], np.zeros((symbols, count, count))
    flows = chances[sources] * forward.next_token[sources, emitted]
    matrices[emitted, targets, sources] = flows / chances[targets]
    machine = Machine(matrices, np.ones(count), component.machine.tolerance)
    if (backward := _search(machine, chances[None], len(component.phases))) is None:
        return None
    return max(entropy(chances) - backward.probabilities @ entropy(backward.beliefs), 0)


def _search(machine: Machine, phases: np.ndarray, period: int) -> EpsilonMachine | None:
    size = len(machine.final)
    for roots, directions in _candidates(machine, phases, period):
        keys = roots @ directions
        roots = roots[[0, *identify(keys, keys[:1], machine.tolerance)[1]]]
        states = explore(machine, roots, directions, size + _DEEPEST, size + _MOST_STATES)
        if not states.complete:
            continue
        chances = long_run(moves(states).toarray().T, np.ones(len(states.beliefs)))[0]
        kept = np.flatnonzero(chances > 0)
        # Only a GHMM can have beliefs that belong to another process.
        bias = abs((chances @ states.beliefs - phases.mean(0)) @ directions).max()
        belongs = machine.has_states or bias < machine.tolerance**0.5
        if belongs and _closes_exactly(machine, states, kept, directions):
            return _minimized(states, kept, chances, machine.tolerance)
    return None


def _candidates(
    machine: Machine, phases: np.ndarray, period: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield beliefs that may be causal states, and directions that tell their successors apart."""
    states = np.eye(len(machine.final))
    if machine.has_states and ((machine.matrices > 0).sum(2) <= 1).all():
        yield states, projections(len(states))  # unifilar: a state leads only to states
    directions = machine.directions()
    if machine.has_states:
        yield states, directions
    if len(phases) > 1:
        yield phases, directions
    yield _sharpened(machine, phases[0], period)[None], directions


def _minimized(
    states: MixedStates, kept: np.ndarray, chances: np.ndarray, tolerance: float
) -> EpsilonMachine:
    """Merge the `kept` beliefs that no word tells apart, by Moore's refinement of a partition."""
    next_token, successors = states.next_token[kept], states.successors[kept]
    successors = np.where(successors < 0, -1, np.searchsorted(kept, successors))
    keys = next_token @ projections(next_token.shape[1])
    labels = identify(keys, keys[:1], tolerance)[0]
    while True:
        moved = np.where(successors < 0, -1, labels[successors])
        _, firsts, finer = np.unique(
            np.column_stack([labels, moved]), axis=0, return_index=True, return_inverse=True
        )
        if len(firsts) == labels.max() + 1:
            beliefs, merged = states.beliefs[kept[firsts]], np.bincount(labels, chances[kept])
            return EpsilonMachine(beliefs, next_token[firsts], moved[firsts], merged)
        labels = finer


def _sharpened(machine: Machine, belief: np.ndarray, period: int) -> np.ndarray:
    """Return the belief after some random words, each repeated until it can tell no more."""
    rng, (matrices, final, tolerance) = np.random.default_rng(0), machine
    emission = matrices @ final
    for _ in range(_WORDS):
        word = np.eye(len(belief))
        for _ in range(period * rng.integers(1, 2 + _LONGEST_WORD // period)):
            chances = emission @ belief
            chances[chances < tolerance * chances.max()] = 0
            matrix = matrices[rng.choice(len(chances), p=chances / chances.sum())]
            belief, word = belief @ matrix / (belief @ matrix @ final), word @ matrix
            word /= abs(word).max()
        power = _highest_power(word, tolerance)
        if (chance := belief @ power @ final) > tolerance**0.5 * abs(power @ final).max():
            belief = belief @ power / chance
            if abs(power - np.outer(power @ final, belief)).max() < tolerance:
                break  # this word leads every belief to the same one
    return belief


def _highest_power(matrix: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a very high power, scaled; or zeros, for a word that cannot be repeated."""
    for _ in range(_SQUARINGS):
        square = matrix @ matrix
        if (size := abs(square).max()) <= tolerance:
            return 0 * square
        matrix, before = square / size, matrix
        if abs(matrix - before).max() < 1e-15:
            break
    return matrix


def _closes_exactly(
    machine: Machine, states: MixedStates, kept: np.ndarray, directions: np.ndarray
) -> bool:
    """Tell a finite set from a fractal that ends at the tolerance.

    The latter merges beliefs that are only a little nearer than those which it keeps apart.
    """
    from scipy.spatial.distance import pdist

    nearest = pdist(states.beliefs[kept] @ directions, "chebyshev").min(initial=1)
    return merge_errors(machine, states, kept, directions).max() < nearest**2

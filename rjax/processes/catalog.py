"""The small processes of computational mechanics, each from its stationary start."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from rjax.inputs.arguments import namespace, require_all
from rjax.processes.checks import as_scalars
from rjax.processes.ghmm import GHMM
from rjax.processes.hmm import HMM
from rjax.processes.operators import Values

_CHANCE, _ANY = (0, 1), (-np.inf, np.inf)


def mess3(x: ArrayLike = 0.05, alpha: ArrayLike = 0.85) -> HMM:
    """Build the Mess3 process: three states and three symbols, with beliefs that form a fractal.

    Args:
        x: The probability of moving to each other state, at most 0.5.
        alpha: The probability that the symbol names the new state. The other two share the rest.

    Returns:
        An `HMM` with a uniform start.

    Example:
        >>> import rjax
        >>> print(rjax.processes.mess3().mixed_states(depth=1).beliefs[1].round(3))  # after a 0
        [0.85  0.075 0.075]
    """
    x, alpha = as_scalars({"x": (0, 0.5), "alpha": _CHANCE}, x, alpha)
    same = np.eye(3)
    moves = (1 - 2 * x) * same + x * (1 - same)
    emissions = alpha * same + (1 - alpha) / 2 * (1 - same)
    return HMM(moves * emissions[:, None, :], np.full(3, 1 / 3))


def two_state(flip: ArrayLike = 0.1, error: ArrayLike = 0.1) -> HMM:
    """Build the two-state process: a hidden bit that flips at random and is reported with noise.

    Args:
        flip: The probability that the bit flips at each step.
        error: The probability that the symbol is the opposite of the new bit.

    Returns:
        An `HMM` with a uniform start.

    Example:
        >>> import rjax
        >>> print(rjax.processes.two_state(error=0.2).mixed_states(depth=1).beliefs[1].round(2))
        [0.8 0.2]
    """
    flip, error = as_scalars({"flip": _CHANCE, "error": _CHANCE}, flip, error)
    same = np.eye(2)
    moves, emissions = ((1 - p) * same + p * (1 - same) for p in (flip, error))
    return HMM(moves * emissions[:, None, :], np.full(2, 0.5))


def golden_mean(stay: ArrayLike = 0.5) -> HMM:
    """Build the golden mean process, which never emits two 1s in a row.

    Args:
        stay: The probability that state 0 emits 0 and stays.

    Returns:
        A stationary `HMM` of two states.

    Example:
        >>> import rjax
        >>> print(f"{rjax.processes.golden_mean().entropy_rate().value:.4f}")
        0.6667
    """
    (stay,) = as_scalars({"stay": _CHANCE}, stay)
    return _from_edges(2, (0, 0, 0, stay), (1, 0, 1, 1 - stay), (0, 1, 0, 1))


def even(stay: ArrayLike = 0.5) -> HMM:
    """Build the even process, whose runs of 1s have even length.

    Args:
        stay: The probability that state 0 emits 0 and stays.

    Returns:
        A stationary `HMM` of two states.

    Example:
        >>> import rjax
        >>> print(f"{rjax.processes.even().excess_entropy().value:.3f}")
        0.918
    """
    (stay,) = as_scalars({"stay": _CHANCE}, stay)
    return _from_edges(2, (0, 0, 0, stay), (1, 0, 1, 1 - stay), (1, 1, 0, 1))


def sns(stay_first: ArrayLike = 0.5, stay_second: ArrayLike = 0.5) -> HMM:
    """Build the simple nonunifilar source, which emits 1 on leaving its second state and else 0.

    Args:
        stay_first, stay_second: The probability of staying in each state.

    Returns:
        A stationary `HMM` of two states.

    Example:
        >>> import rjax
        >>> len(rjax.processes.sns().mixed_states(depth=10).beliefs)  # each run of 0s adds one
        12
    """
    first, second = as_scalars(
        {"stay_first": _CHANCE, "stay_second": _CHANCE}, stay_first, stay_second
    )
    zeros = (0, 0, 0, first), (0, 0, 1, 1 - first), (0, 1, 1, second)
    return _from_edges(2, *zeros, (1, 1, 0, 1 - second))


def z1r(one: ArrayLike = 0.5) -> HMM:
    """Build the zero-one-random process: blocks of 0, 1 and a random bit.

    Args:
        one: The probability that the random bit is 1.

    Returns:
        A stationary `HMM` of three states, one for each place in a block.

    Example:
        >>> import rjax
        >>> print(f"{rjax.processes.z1r().entropy_rate().value:.4f}")  # one bit in three tokens
        0.3333
    """
    (one,) = as_scalars({"one": _CHANCE}, one)
    return _from_edges(3, (0, 0, 1, 1), (1, 1, 2, 1), (0, 2, 0, 1 - one), (1, 2, 0, one))


def rrxor(first_one: ArrayLike = 0.5, second_one: ArrayLike = 0.5) -> HMM:
    """Build the random-random-XOR process: blocks of two random bits and their XOR.

    Args:
        first_one, second_one: The probability that each random bit is 1.

    Returns:
        A stationary `HMM`. State 0 begins a block, states 1 and 2 hold the first bit, and states 3
        and 4 the XOR.

    Example:
        >>> import rjax
        >>> len(rjax.processes.rrxor().mixed_states().beliefs)
        36
    """
    a, b = as_scalars({"first_one": _CHANCE, "second_one": _CHANCE}, first_one, second_one)
    edges = []
    for bit, first, second in ((0, 1 - a, 1 - b), (1, a, b)):
        edges += [(bit, 0, 1 + bit, first), (bit, 3 + bit, 0, 1)]
        edges += [(bit, 1 + held, 3 + (held ^ bit), second) for held in (0, 1)]
    return _from_edges(5, *edges)


def bloch_walk(alpha: ArrayLike = 1.0, beta: ArrayLike = 51**0.5) -> GHMM:
    """Build the Bloch walk: weak measurements of a qubit along two axes, with four outcomes.

    Args:
        alpha, beta: Their ratio sets the strength of a measurement. They must not both be 0.

    Returns:
        A `GHMM` whose beliefs are (1, a, b), with (a, b) in the unit disc.

    Example:
        >>> import rjax
        >>> print(rjax.processes.bloch_walk().mixed_states(depth=1).beliefs[1].round(3))
        [1.    0.    0.275]
    """
    alpha, beta = as_scalars({"alpha": _ANY, "beta": _ANY}, alpha, beta)
    size = alpha**2 + beta**2
    require_all(size != 0, size, "alpha and beta must not both be 0")
    tilt, shrink = alpha * beta / (2 * size), (alpha**2 - beta**2) / (4 * size)
    edges = []
    for symbol, (axis, sign) in enumerate([(2, 1), (2, -1), (1, 1), (1, -1)]):
        edges += [(symbol, 0, 0, 0.25), (symbol, axis, axis, 0.25)]
        edges += [(symbol, 3 - axis, 3 - axis, shrink)]
        edges += [(symbol, 0, axis, sign * tilt), (symbol, axis, 0, sign * tilt)]
    return GHMM(_matrices(3, edges), np.eye(3)[0], final=np.eye(3)[0])


def _from_edges(states: int, *edges: tuple[int, int, int, Any]) -> HMM:
    return HMM(_matrices(states, list(edges)))


def _matrices(states: int, edges: list[tuple[int, int, int, Any]]) -> Values:
    """Build transition matrices from a list of (symbol, from, to, entry)."""
    *index, entries = zip(*edges, strict=True)
    places = np.zeros((max(index[0]) + 1, states, states, len(edges)))
    places[*index, np.arange(len(edges))] = 1
    return (places * namespace(entries).array(entries)).sum(-1)

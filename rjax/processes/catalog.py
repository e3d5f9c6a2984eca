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
    """Three states, whose beliefs form a fractal.

    It moves to each other state with probability `x`, and then names the state that it is in with
    probability `alpha`, or else one of the other two.
    """
    x, alpha = as_scalars({"x": (0, 0.5), "alpha": _CHANCE}, x, alpha)
    same = np.eye(3)
    moves = (1 - 2 * x) * same + x * (1 - same)
    emissions = alpha * same + (1 - alpha) / 2 * (1 - same)
    return HMM(moves * emissions[:, None, :], np.full(3, 1 / 3))


def two_state(flip: ArrayLike = 0.1, error: ArrayLike = 0.1) -> HMM:
    """A bit that flips with probability `flip`, and is misreported with probability `error`."""
    flip, error = as_scalars({"flip": _CHANCE, "error": _CHANCE}, flip, error)
    same = np.eye(2)
    moves, emissions = ((1 - p) * same + p * (1 - same) for p in (flip, error))
    return HMM(moves * emissions[:, None, :], np.full(2, 0.5))


def golden_mean(stay: ArrayLike = 0.5) -> HMM:
    """No two 1s in a row. State 0 emits 0 and stays with probability `stay`."""
    (stay,) = as_scalars({"stay": _CHANCE}, stay)
    return _from_edges(2, (0, 0, 0, stay), (1, 0, 1, 1 - stay), (0, 1, 0, 1))


def even(stay: ArrayLike = 0.5) -> HMM:
    """Runs of 1s have even length. State 0 emits 0 and stays with probability `stay`."""
    (stay,) = as_scalars({"stay": _CHANCE}, stay)
    return _from_edges(2, (0, 0, 0, stay), (1, 0, 1, 1 - stay), (1, 1, 0, 1))


def sns(stay_first: ArrayLike = 0.5, stay_second: ArrayLike = 0.5) -> HMM:
    """The simple nonunifilar source. It emits 1 on leaving its second state, and else 0."""
    first, second = as_scalars(
        {"stay_first": _CHANCE, "stay_second": _CHANCE}, stay_first, stay_second
    )
    zeros = (0, 0, 0, first), (0, 0, 1, 1 - first), (0, 1, 1, second)
    return _from_edges(2, *zeros, (1, 1, 0, 1 - second))


def z1r(one: ArrayLike = 0.5) -> HMM:
    """Blocks of 0, 1 and a random bit, which is 1 with probability `one`."""
    (one,) = as_scalars({"one": _CHANCE}, one)
    return _from_edges(3, (0, 0, 1, 1), (1, 1, 2, 1), (0, 2, 0, 1 - one), (1, 2, 0, one))


def rrxor(first_one: ArrayLike = 0.5, second_one: ArrayLike = 0.5) -> HMM:
    """Blocks of two random bits, which are 1 with these probabilities, and their XOR.

    State 0 begins a block, states 1 and 2 hold the first bit, and states 3 and 4 the XOR.
    """
    a, b = as_scalars({"first_one": _CHANCE, "second_one": _CHANCE}, first_one, second_one)
    edges = []
    for bit, first, second in ((0, 1 - a, 1 - b), (1, a, b)):
        edges += [(bit, 0, 1 + bit, first), (bit, 3 + bit, 0, 1)]
        edges += [(bit, 1 + held, 3 + (held ^ bit), second) for held in (0, 1)]
    return _from_edges(5, *edges)


def bloch_walk(alpha: ArrayLike = 1.0, beta: ArrayLike = 51**0.5) -> GHMM:
    """Weak measurements of a qubit along two axes, with four outcomes.

    Its beliefs are (1, a, b), with (a, b) in the unit disc. Only `alpha` / `beta` matters.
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
    """From a list of (symbol, from, to, entry)."""
    *index, entries = zip(*edges, strict=True)
    places = np.zeros((max(index[0]) + 1, states, states, len(edges)))
    places[*index, np.arange(len(edges))] = 1
    return (places * namespace(entries).array(entries)).sum(-1)

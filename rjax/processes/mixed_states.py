"""Listing the beliefs that a process can reach, in NumPy since their number depends on values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rjax.numerics.pytree import show

MOST_BELIEFS, DEEPEST = 300_000, 1000
_MOST_EDGES = 2**23
_PROJECTIONS = 4
_FEW_KEYS, _FEW_KNOWN = 16, 4096


class Machine(NamedTuple):
    """A process in float64. Beliefs within `tolerance` of each other count as one."""

    matrices: np.ndarray
    final: np.ndarray
    tolerance: float

    @property
    def has_states(self) -> bool:
        """Whether this is an HMM, whose coordinates are hidden states."""
        return bool((self.final == 1).all() and self.matrices.min() >= 0)

    def directions(self) -> np.ndarray:
        """Return directions along which beliefs differ only if they predict differently.

        Each is a randomly weighted sum of words of all lengths. An orthonormal basis of those
        would magnify rounding with each length, until it told equivalent states apart.
        """
        rng, size = np.random.default_rng(0), len(self.final)
        words = np.tile(self.final[:, None], _PROJECTIONS)
        directions = np.zeros_like(words)
        for _ in range(size):
            weights = 1 + rng.normal(size=(len(self.matrices), 1, _PROJECTIONS)) / 2
            words = (weights * (self.matrices @ words)).sum(0)
            words /= abs(words).max(0)
            directions += rng.normal(size=_PROJECTIONS) * words
        return directions / size**0.5

    def next_token(self, beliefs: np.ndarray) -> np.ndarray:
        emission = self.matrices @ self.final
        raw = beliefs @ emission.T
        if (self.matrices < 0).any() or (self.final < 0).any():  # a zero may be a cancellation
            noise = self.tolerance * np.abs(beliefs).max(1, keepdims=True) * np.abs(emission).max()
            raw[raw <= noise] = 0
        return raw / raw.sum(1, keepdims=True)


class MixedStates(NamedTuple):
    """The reachable beliefs, in order of the shortest word that leads to each.

    Attributes:
        beliefs: (n, d). The first is the start.
        next_token: (n, V), the distribution of the next symbol.
        successors: (n, V), the row that each symbol leads to; −1 if impossible or not followed.
        depths: (n,), the length of that shortest word.
        complete: True if no word leads to a further belief.
    """

    beliefs: np.ndarray
    next_token: np.ndarray
    successors: np.ndarray
    depths: np.ndarray
    complete: bool

    def __repr__(self) -> str:
        return show("MixedStates", count=len(self.beliefs), complete=self.complete)


def projections(dimension: int) -> np.ndarray:
    """A few fixed random directions tell beliefs apart as well as all their coordinates do."""
    return np.random.default_rng(0).normal(size=(dimension, _PROJECTIONS))


def explore(
    machine: Machine, roots: np.ndarray, directions: np.ndarray, depth: int, limit: int
) -> MixedStates:
    """Follow words from `roots` to `depth`, or until one more symbol would pass `limit` beliefs."""
    symbols = len(machine.matrices)
    emission, projected = machine.matrices @ machine.final, machine.matrices @ directions
    levels, successors, known = [roots], [], roots @ directions
    while len(levels) <= depth and 0 < len(levels[-1]) * symbols <= _MOST_EDGES:
        frontier = levels[-1]
        rows, emitted = np.nonzero(machine.next_token(frontier))
        scales = (frontier @ emission.T)[rows, emitted, None]
        keys = (frontier @ projected)[emitted, rows] / scales
        if len(keys) > limit and _far_more_than(limit, keys, machine.tolerance):
            break
        places, fresh = identify(keys, known, machine.tolerance)
        if len(known) + len(fresh) > limit:
            break
        successors.append(np.full((len(frontier), symbols), -1, np.int32))
        successors[-1][rows, emitted] = places
        beliefs = np.empty((len(fresh), frontier.shape[1]))
        for symbol in np.unique(emitted[fresh]):
            chosen = emitted[fresh] == symbol
            beliefs[chosen] = frontier[rows[fresh[chosen]]] @ machine.matrices[symbol]
        levels.append(beliefs / scales[fresh])
        known = np.vstack([known, keys[fresh]])

    successors.append(np.full((len(levels[-1]), symbols), -1, np.int32))
    beliefs = np.vstack(levels)
    depths = np.repeat(np.arange(len(levels)), [len(level) for level in levels])
    complete = not len(levels[-1])
    return MixedStates(
        beliefs, machine.next_token(beliefs), np.vstack(successors), depths, complete
    )


def identify(
    keys: np.ndarray, known: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Match `keys` to `known`; return each key's index, and the rows of the keys that are new."""
    if len(keys) <= _FEW_KEYS and len(known) <= _FEW_KNOWN:
        return _identify_in_turn(keys, known, tolerance)
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    # Rounding finds most repeats quickly; the trees find those that straddle a cell's edge.
    _, firsts, inverse = np.unique(_cells(keys, tolerance), return_index=True, return_inverse=True)
    _, found = KDTree(known, balanced_tree=False).query(
        keys[firsts], p=np.inf, distance_upper_bound=tolerance
    )
    places = np.asarray(found)
    new = np.flatnonzero(places == len(known))
    new = new[np.argsort(firsts[new])]

    own = np.arange(len(new))
    pairs = KDTree(keys[firsts[new]], balanced_tree=False).query_pairs(
        tolerance, p=np.inf, output_type="ndarray"
    )
    leaders = own.copy()
    np.minimum.at(leaders, pairs[:, 1], pairs[:, 0])
    leaders = np.where(leaders[leaders] == leaders, leaders, own)  # nearness is not transitive
    leads = leaders == own
    places[new] = len(known) + (np.cumsum(leads) - 1)[leaders]
    return places[inverse], firsts[new[leads]]


def _identify_in_turn(
    keys: np.ndarray, known: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """`identify` without trees, which cost more to build than they save on a long, thin list."""
    places, fresh, columns = [], [], np.ascontiguousarray(known.T)
    for row, key in enumerate(keys[..., None]):
        distances = abs(columns - key).max(0)
        if distances[place := distances.argmin()] > tolerance:
            place, columns = len(distances), np.hstack([columns, key])
            fresh.append(row)
        places.append(place)
    return np.array(places, int), np.array(fresh, int)


def _far_more_than(limit: int, keys: np.ndarray, tolerance: float) -> bool:
    """Tell from some of the keys whether far more than `limit` differ, without a full search."""
    cells = np.sort(_cells(keys[: 4 * limit], tolerance))
    return int(np.count_nonzero(np.diff(cells))) > 1.5 * limit


def _cells(keys: np.ndarray, tolerance: float) -> np.ndarray:
    """Hash each key to an integer that names its cell in a grid of side `tolerance`."""
    rounded = np.rint(keys / tolerance).astype(np.int64)
    return rounded @ np.random.default_rng(0).integers(2**62, size=keys.shape[1])


def merge_errors(
    machine: Machine, states: MixedStates, sources: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return how far each listed belief is from those that `sources` lead to, and it stands for."""
    beliefs, successors = states.beliefs[sources], states.successors[sources]
    rows, emitted = np.nonzero(successors >= 0)
    scales = (beliefs @ (machine.matrices @ machine.final).T)[rows, emitted, None]
    reached = (beliefs @ (machine.matrices @ directions))[emitted, rows] / scales
    targets, errors = successors[rows, emitted], np.zeros(len(states.beliefs))
    np.maximum.at(errors, targets, abs(reached - (states.beliefs @ directions)[targets]).max(1))
    return errors


def moves(states: MixedStates) -> Any:
    """Return the sparse matrix of transition probabilities between beliefs, indexed [to, from]."""
    from scipy.sparse import csr_array

    rows, emitted = np.nonzero(states.successors >= 0)
    edges = (states.next_token[rows, emitted], (states.successors[rows, emitted], rows))
    return csr_array(edges, shape=(len(states.beliefs),) * 2)


def occupancies(states: MixedStates, weights: np.ndarray) -> Iterator[np.ndarray]:
    """The probability of each belief after 0, 1, 2, … symbols, for as long as it is known."""
    step, unexplored = moves(states), (states.successors < 0).all(1)
    occupancy = np.pad(weights, (0, len(states.beliefs) - len(weights)))
    yield occupancy
    while not occupancy[unexplored].any():
        yield (occupancy := step @ occupancy)

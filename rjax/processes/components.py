"""Splitting a stationary process into its ergodic components, and each of those into phases.

An endless past shows which component and phase it came from, but a long one may hardly do so.
So they are found from the matrices, and each component is measured by itself.
"""

from typing import NamedTuple

import numpy as np

from rjax.processes.mixed_states import Machine, identify
from rjax.processes.operators import invariant_span
from rjax.processes.stationary import long_run


class Component(NamedTuple):
    """An ergodic process that is chosen once, with probability `weight`.

    `phases` has the mean belief at each place in its period, (period, d).
    """

    weight: float
    machine: Machine
    phases: np.ndarray

    @property
    def stationary(self) -> np.ndarray:
        return self.phases.mean(0)


def components(machine: Machine, stationary: np.ndarray) -> list[Component]:
    """Return the components that `stationary` mixes. No two, and no two phases, predict alike."""
    if not np.isfinite(stationary).all():
        raise ValueError("the process has a bad parameter, so it has no stationary state")
    if machine.has_states and (stationary >= 0).all():
        return _from_graph(machine, stationary)
    return _from_spectrum(*_minimal(machine, stationary))


def _from_graph(machine: Machine, stationary: np.ndarray) -> list[Component]:
    """Read an HMM's components from its zeros, which is exact however slowly it mixes."""
    from scipy.sparse.csgraph import connected_components

    machine = machine._replace(matrices=machine.matrices / machine.matrices.sum((0, 2))[:, None])
    total = machine.matrices.sum(0)
    labels = connected_components(total > 0, connection="strong")[1]
    sources, targets = (labels[ends] for ends in np.nonzero(total))
    closed = np.setdiff1d(labels[stationary > 0], sources[sources != targets])
    classes = [np.flatnonzero(labels == label) for label in closed]
    classes.sort(key=len)  # of two that predict alike, the smaller is kept
    phases = [_phases(total, states) for states in classes]
    weights = np.array([stationary[states].sum() for states in classes])

    if len(classes) > 1 or len(phases[0]) > 1:
        directions = machine.directions()
        phases = [_shortest_cycle(each, directions, machine.tolerance) for each in phases]
        keys = np.array([each.mean(0) for each in phases]) @ directions
        places, fresh = identify(keys, keys[:1], machine.tolerance)
        classes, phases = ([each[i] for i in (0, *fresh)] for each in (classes, phases))
        weights = np.bincount(places, weights)

    def restricted(states: np.ndarray) -> Machine:
        if len(states) == len(total):
            return machine
        matrices = machine.matrices[:, states[:, None], states]
        return Machine(matrices, machine.final[states], machine.tolerance)

    return [
        Component(weight, restricted(states), each[:, states])
        for weight, states, each in zip(weights / weights.sum(), classes, phases, strict=True)
    ]


def _phases(total: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return the distribution of the state at each place in the period of one closed class."""
    from scipy.sparse.csgraph import shortest_path

    inner = total[states[:, None], states]
    depths = shortest_path(inner > 0, unweighted=True, indices=0).astype(int)
    sources, targets = np.nonzero(inner)
    period = np.gcd.reduce(depths[sources] + 1 - depths[targets])
    phases = np.zeros((period, len(total)))
    phases[depths % period, states] = long_run(inner, np.ones(len(states)))[0]
    return phases / phases.sum(1, keepdims=True)


def _shortest_cycle(phases: np.ndarray, directions: np.ndarray, tolerance: float) -> np.ndarray:
    """Merge phases that predict alike: the states may have a longer period than the symbols."""
    keys, count = phases @ directions, len(phases)
    period = next(
        shift
        for shift in range(1, count + 1)
        if count % shift == 0 and abs(np.roll(keys, shift, 0) - keys).max() <= tolerance
    )
    return phases.reshape(-1, period, phases.shape[1]).mean(0)


def _from_spectrum(machine: Machine, stationary: np.ndarray) -> list[Component]:
    """Find a minimal GHMM's phases in the eigenvectors whose eigenvalues have modulus 1."""
    from scipy.linalg import schur

    total, final = machine.matrices.sum(0), machine.final
    slack = max(machine.tolerance, 16 * abs(total @ final - final).max() / abs(final).max())

    def lasting(matrix: np.ndarray) -> np.ndarray:
        found = schur(matrix, sort=lambda real, imaginary: np.hypot(real, imaginary) > 1 - slack)
        return found[1][:, : found[-1]]

    right, left = lasting(total), lasting(total.T).T
    if len(left) < 2:
        return [Component(1.0, machine, stationary[None])]
    left = np.linalg.solve(left @ right, left)
    shift = left @ total @ right

    # In the long run, a word only scales a phase by its probability there, and moves it on. With
    # the moves undone, the phases are the eigenvectors of any weighted sum of words.
    rng, back = np.random.default_rng(0), np.linalg.inv(shift)
    words, mixture = right, np.zeros_like(shift)
    for _ in range(len(total)):
        words = np.tensordot(rng.normal(size=len(machine.matrices)), machine.matrices, 1) @ words
        words = words @ back / abs(words).max()
        mixture += rng.normal() * left @ words
    phases = np.real(np.linalg.eig(mixture.T)[1].T) @ left
    phases /= (phases @ final)[:, None]

    coordinates = right @ np.linalg.inv(phases @ right)
    weights, following = stationary @ coordinates, (phases @ total @ coordinates).argmax(1)
    found, waiting = [], list(range(len(phases)))
    while waiting:
        cycle = [waiting.pop(0)]
        while (after := following[cycle[-1]]) in waiting:
            waiting.remove(after)
            cycle.append(after)
        if (weight := weights[cycle].sum()) > 0:
            found.append(Component(weight, *_minimal(machine, phases[cycle])))
    return found


def _minimal(machine: Machine, beliefs: np.ndarray) -> tuple[Machine, np.ndarray]:
    """Drop the directions that `beliefs` never reach, and those that no word's value depends on."""
    matrices, final, tolerance = machine
    basis = invariant_span(matrices.transpose(0, 2, 1), np.atleast_2d(beliefs).T, tolerance)
    basis = basis @ invariant_span(basis.T @ matrices @ basis, (final @ basis)[:, None], tolerance)
    return Machine(basis.T @ matrices @ basis, final @ basis, tolerance), beliefs @ basis

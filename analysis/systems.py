"""Computations whose routing is known."""

from collections.abc import Callable

import numpy as np

Tape = np.ndarray
_SEARCHING, _MARKED, _RETURNING, _CLEARING, _DONE = range(5)
_MARK = 2


def planted_chain(
    sigma: np.ndarray, routing: np.ndarray, tau: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, H and Y with this σ, R and τ under linear kernels at ridge 0.

    `noise` has 2 (k₁ + k₂) columns with mean 0 and covariance I. The modes u and v are the columns
    of X and Y.
    """
    k1, k2 = routing.shape
    x, e1, e2, e3 = np.split(noise, [k1, 2 * k1, 2 * k1 + k2], axis=-1)
    rest = np.linalg.cholesky(np.eye(k2) - routing.T @ routing).T
    h = np.concatenate([sigma * x + np.sqrt(1 - sigma**2) * e1, e2], -1)
    return x, h, tau * (h @ np.vstack([routing, rest])) + np.sqrt(1 - tau**2) * e3


def transducers(bits: int = 6) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """All inputs, their increments, and each step of two machines that compute them.

    The first turns 1s to 0 on its way up, and halts at the first 0. The second marks that 0 on its
    way to the top, and rewrites on its way down. A step is the one-hot state, head and tape.
    """
    inputs = np.arange(2**bits)[:, None] >> np.arange(bits) & 1
    outputs = np.roll(inputs, -1, 0)

    def run(machine: Callable[[int, int, Tape], tuple[int, int]], steps: int) -> list[np.ndarray]:
        configurations, tapes = [], inputs.copy()
        places = [(_SEARCHING, 0)] * len(tapes)
        for _ in range(steps + 1):
            states, heads = np.array(places).T
            cells = np.eye(3)[tapes].reshape(len(tapes), -1)
            parts = np.eye(5)[states], np.eye(bits)[heads], cells
            configurations.append(np.hstack(parts).astype(np.float32))
            places = [machine(*place, tape) for place, tape in zip(places, tapes, strict=True)]
        assert (tapes == outputs).all()
        return configurations

    return inputs, outputs, run(_carry, bits), run(_two_pass, 2 * bits)


def _carry(state: int, head: int, tape: Tape) -> tuple[int, int]:
    if state == _DONE:
        return state, head
    tape[head] = 1 - tape[head]
    return (_DONE, head) if tape[head] or head == len(tape) - 1 else (state, head + 1)


def _two_pass(state: int, head: int, tape: Tape) -> tuple[int, int]:
    if state in (_SEARCHING, _MARKED):
        if state == _SEARCHING and tape[head] == 0:
            state, tape[head] = _MARKED, _MARK
        if head < len(tape) - 1:
            return state, head + 1
        return _RETURNING if state == _MARKED else _CLEARING, head
    if state == _CLEARING or tape[head] == _MARK:
        state, tape[head] = _CLEARING, tape[head] == _MARK
    return (state, head - 1) if head else (_DONE, head)

"""Modular addition as a process: blocks of a, b and a + b mod p."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from rjax.inputs.arguments import namespace, require_count
from rjax.processes.checks import as_scalars
from rjax.processes.ehmm import EHMM
from rjax.processes.hmm import HMM, sparse_hmm
from rjax.processes.operators import Operators, Sources

_LARGEST_MODULUS = 512


def rrmod(p: int = 113, *, synchronized: bool = True) -> HMM:
    """Build the modular addition process: blocks of two random numbers and their sum modulo p.

    Args:
        p: The modulus, from 2 to 512.
        synchronized: Whether it starts at the beginning of a block. Otherwise it starts from the
            stationary distribution, anywhere in a block.

    Returns:
        An `HMM`. State 0 begins a block, state 1 + a holds the first number, and state 1 + p + c
        the sum.

    Example:
        >>> import rjax
        >>> print(rjax.processes.rrmod(4).optimal_loss(3).value.round(3))  # log 4, log 4, 0
        [1.386 1.386 0.   ]
    """
    p = _checked_modulus(p)
    x = np.arange(p)
    sources, entries = np.zeros((p, 2 * p + 1), int), np.zeros((p, 1, 2 * p + 1))
    entries[x, 0, 1 + x] = 1 / p
    sources[:, 1 + p :], entries[:, 0, 1 + p :] = 1 + (x - x[:, None]) % p, 1 / p
    sources[:, 0], entries[:, 0, 0] = 1 + p + x, 1
    start = np.eye(2 * p + 1)[0] if synchronized else np.append(1, np.full(2 * p, 1 / p)) / 3
    return sparse_hmm(Operators(entries, Sources(sources)), start)


def srrmod(
    p: int = 113,
    frequencies: Sequence[int] = (38, 30, 41, 18, 36),
    *,
    amplitudes: ArrayLike = 1.0,
    scale: ArrayLike = 1.0,
    additive: bool = False,
) -> EHMM:
    """Build soft modular addition: `z(a b c) = scale² Σⱼ Aⱼ cos(2π ωⱼ (a + b − c) / p)`.

    Its predictive vectors lie on a regular polygon for each frequency ωⱼ. For a start anywhere in
    a block, take `local_distribution(phases=3)`.

    Args:
        p: The modulus, from 2 to 512.
        frequencies: The ωⱼ, integers from 1 to ⌊p/2⌋.
        amplitudes: A, one for all frequencies or one for each.
        scale: Poncini's form has 1/p, which leaves the sum all but uniform.
        additive: Whether the logits of successive blocks add. Otherwise they multiply, which can
            make the right sum the least likely and overflows on long words. Train on this form.

    Returns:
        An `EHMM` on p symbols.

    Example:
        >>> import numpy as np, rjax
        >>> logits = np.asarray(rjax.processes.srrmod(5, [1]).word_logits(3))
        >>> print(logits[1, 2].round(2))  # 1 + 2 = 3
        [-0.81 -0.81  0.31  1.    0.31]
    """
    p = _checked_modulus(p)
    omega = np.asarray(frequencies)
    if omega.ndim != 1 or omega.dtype.kind not in "iu" or ((omega < 1) | (omega > p // 2)).any():
        raise ValueError(f"frequencies must be integers from 1 to {p // 2}, not {frequencies}")
    (scale,) = as_scalars({"scale": (-np.inf, np.inf)}, scale)
    xp = namespace(amplitudes, scale)
    strengths = xp.asarray(amplitudes)
    if strengths.shape not in ((), omega.shape):
        raise ValueError(f"amplitudes must be one number or {len(omega)}, not {strengths.shape}")

    width = 2 * len(omega)
    angles = 2 * np.pi * (np.outer(np.arange(p), omega) % p) / p
    cos, sin = np.cos(angles), np.sin(angles)
    vertices = np.stack([cos, sin], 2).reshape(p, width)
    turns = np.array([[cos, sin], [-sin, cos]])
    rotations = np.einsum("abxj,jk->xjakb", turns, np.eye(len(omega))).reshape(p, width, width)

    # Coordinates: 0 begins a block, then a, then a + b; if additive, two more ticks and the total.
    size = 2 * width + (4 if additive else 1)
    first, second, total = slice(1, 1 + width), slice(1 + width, 1 + 2 * width), -int(additive)
    moves, clock, readout = np.zeros((3, p, size, size))
    moves[:, 0, first], moves[:, first, second] = vertices, rotations
    readout[:, second, total] = vertices
    if additive:
        clock[:, [0, -3, -2, -1], [-3, -2, 0, -1]] = 1
    by_row = xp.pad(xp.repeat(strengths * np.ones(len(omega)), 2), (1 + width, 3 * additive))
    matrices = scale * moves + clock + by_row[:, None] * readout
    return EHMM(matrices, np.eye(size)[0], final=np.eye(size)[total])


def _checked_modulus(p: Any) -> int:
    if require_count("p", p, 2) > _LARGEST_MODULUS:
        raise ValueError(f"p must be at most {_LARGEST_MODULUS}, not {p}")
    return int(p)

"""The Fourier circuit of a network that adds modulo p, as routing and the logits show it."""

from typing import Any

import numpy as np

import rjax
from analysis.study import Results

HIDDEN = "blocks.0.mlp.hidden"
_DECODER_MODES = 8


def circuit(task: rjax.ModularAddition, model: Any, seed: int) -> Results:
    """The share of (σRτ)² that keeps its frequency, and of the logits that cosines explain.

    X is the pair. Under a delta kernel on distinct rows it holds every function of H, so H stands
    in for it, which spares a p² × p² matrix. The control pairs the rows with the wrong (a, b).
    """
    table = task.capture(model, [HIDDEN, "logits"])
    hidden, logits = table[HIDDEN], table["logits"] - table["logits"].mean(1, keepdims=True)
    ranks, ridges = (hidden.shape[1], _DECODER_MODES), (rjax.Relative(1e-5), None, None)
    routing = rjax.route(hidden, hidden, logits, k=ranks, kernel=rjax.Linear(), ridge=ridges)
    wrong = np.random.default_rng(seed).permutation(len(hidden))
    return {
        "routed": rjax.stats.frequency_blocks(routing, hidden, logits).trace(),
        "shuffled": rjax.stats.frequency_blocks(routing, hidden[wrong], logits[wrong]).trace(),
        "cosines": rjax.stats.cosine_fit(logits).shares.sum(),
    }


def crossing(steps: np.ndarray, curve: np.ndarray, level: float) -> float:
    """The step from which the curve stays at or above the level; NaN if it ends below."""
    if not (below := np.flatnonzero(curve < level)).size:
        return steps[0]
    last = slice(below[-1], below[-1] + 2)
    return np.interp(level, curve[last], steps[last]) if curve[-1] >= level else np.nan


def halfway(steps: np.ndarray, curve: np.ndarray, start: float) -> float:
    """When the curve has made half its rise from the step `start` to the last one."""
    return crossing(steps, curve, (curve[np.searchsorted(steps, start)] + curve[-1]) / 2)

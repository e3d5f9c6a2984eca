"""The Fourier circuit of a network that adds modulo p, as routing and the logits show it."""

from typing import Any

import numpy as np
from jax import Array

import rjax
from analysis.study import Results

HIDDEN = "blocks.0.mlp.hidden"
_DECODER_MODES = 8


def spectrum(task: rjax.ModularAddition, model: Any) -> Results:
    fit = rjax.stats.cosine_fit(task.capture(model, ["logits"])["logits"])
    is_key = np.isin(1 + np.arange(task.p // 2), fit.key_frequencies())
    return {"shares": fit.shares, "is_key": is_key}


def circuit(task: rjax.ModularAddition, model: Any, is_key: np.ndarray, seed: int) -> Results:
    """The share of (σRτ)² that keeps its frequency, and of the logits that the key cosines explain.

    One control routes through the logits in place of the hidden units, and one pairs the rows with
    the wrong (a, b).
    """
    table = task.capture(model, [HIDDEN, "logits"])
    hidden, logits = table[HIDDEN], table["logits"] - table["logits"].mean(1, keepdims=True)
    through_hidden, through_logits = (_route_pairs(h, logits) for h in (hidden, logits))
    wrong = np.random.default_rng(seed).permutation(len(hidden))
    cases = {
        "routed": (through_hidden, hidden, logits),
        "logits_alone": (through_logits, logits, logits),
        "shuffled": (through_hidden, hidden[wrong], logits[wrong]),
    }
    shares = {name: rjax.stats.frequency_blocks(*case).trace() for name, case in cases.items()}
    return shares | {"cosines": np.asarray(rjax.stats.cosine_fit(logits).shares)[is_key].sum()}


def _route_pairs(h: Array, y: Array) -> rjax.Routing:
    """X is the pair (a, b), under a delta kernel, which holds every function of H.

    So H with hardly any ridge stands in for it, and spares a p² × p² matrix.
    """
    ranks, ridges = (h.shape[1], _DECODER_MODES), (rjax.Relative(1e-5), None, None)
    return rjax.route(h, h, y, k=ranks, kernel=rjax.Linear(), ridge=ridges)


def crossing(steps: np.ndarray, curve: np.ndarray, level: float) -> float:
    """The step from which the curve stays at or above the level; NaN if it ends below."""
    if not (below := np.flatnonzero(curve < level)).size:
        return steps[0]
    last = slice(below[-1], below[-1] + 2)
    return np.interp(level, curve[last], steps[last]) if curve[-1] >= level else np.nan


def halfway(steps: np.ndarray, curve: np.ndarray, start: float) -> float:
    """When the curve has made half its rise from the step `start` to the last one."""
    return crossing(steps, curve, (curve[np.searchsorted(steps, start)] + curve[-1]) / 2)

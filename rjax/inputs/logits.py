"""Masked logits: entries of −∞, or nearly that, which mean "impossible" and are no distance."""

from typing import Any

import numpy as np
from jax import Array

from rjax.numerics.backend import evaluate_now, is_traced, xp
from rjax.numerics.derivatives import is_float
from rjax.numerics.sharding import find_split

_MASKED_BELOW, _LARGEST_LOGIT = -9000.0, 900.0  # the mildest mask in use is −10,000
_SAMPLED_ROWS, _FEWEST_ROWS = 1024, 8


def has_masks(rows: Array) -> Array:
    """Whether some rows (n, d) are ordinary numbers, among which masks come and go or are −∞."""
    masked = rows < _MASKED_BELOW
    shows = (masked & ~masked.all(0)) | (rows == -np.inf)
    ordinary = ~(xp.abs(xp.where(masked, 0, rows)) > _LARGEST_LOGIT).any() & ~masked.all(1).any()
    return ordinary & (shows.any(1).sum() >= _FEWEST_ROWS)


def floor_for(view: Any) -> float | None:
    """The lowest real entry in a sample of a concrete view with masked logits; else None."""
    if is_traced(view) or view.ndim < 2 or not view.size or not is_float(view) or find_split(view):
        return None
    step = -(-view.size // (_SAMPLED_ROWS * view.shape[-1]))

    def sampled(view: Array) -> Array:
        return view[:: min(step, len(view))].reshape(-1, view.shape[-1])

    rows: Any = np.asarray(evaluate_now(sampled, view), np.float64)
    if not rows.min(initial=0, where=rows == rows) < _MASKED_BELOW or not evaluate_now(
        has_masks, rows
    ):
        return None
    return float(rows.min(initial=_LARGEST_LOGIT, where=rows >= _MASKED_BELOW))


def unmasked(view: Any, floor: float | None) -> Any:
    def raised(view: Array) -> Array:
        return xp.where(view < _MASKED_BELOW, xp.asarray(floor, view.dtype), view)

    if floor is None or not is_float(view):
        return view
    return raised(view) if is_traced(view) else evaluate_now(raised, view)

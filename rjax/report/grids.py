"""Pictures of a sweep."""

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from rjax.report.marks import GRAY, INK, heat_map
from rjax.stats.sweep import Sweep

_MOST_LABELS = 24


def draw_sweep(figure: FigureBase, found: Sweep) -> None:
    sides = {"mean σ, in sample": found.sigma, f"mean {found.kind} τ, in sample": found.tau}
    for axes, (label, strengths) in zip(figure.subplots(2, 1), sides.items(), strict=True):
        means = np.where(found.converged, np.mean(strengths, -1), np.nan)
        _draw_grid(axes, means, np.asarray(found.scales), label)


def _draw_grid(axes: Axes, values: ArrayLike, scales: np.ndarray, label: str) -> None:
    """A row for each layer, and a block of ridges for each scale. NaN is grey."""
    layers, _, ridges = np.shape(values)
    table = np.reshape(values, (layers, -1))
    style = {"signed": False, "written": bool(np.isfinite(table).all()), "ylabel": "layer"}
    heat_map(axes, table, label, limit=None if "causal" in label else 1, **style)
    axes.set_facecolor(GRAY)
    step = -(-len(scales) // _MOST_LABELS)
    centers = np.arange(len(scales)) * ridges + (ridges + 1) / 2
    axes.set_xticks(centers[::step], [f"{scale:g}" for scale in scales[::step]])
    axes.set_xlabel("scale" if ridges == 1 else f"scale, and within each the {ridges} ridges")
    if ridges > 1:
        axes.vlines(np.arange(1, len(scales)) * ridges + 0.5, 0.5, layers + 0.5, INK, linewidth=1)

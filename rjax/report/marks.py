"""Small pictures that many results share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

POSITIVE, NEGATIVE, STRONG, GRAY, INK = "#b2182b", "#2166ac", "#1b6b5f", "#b8bcc2", "#22262b"
SERIES = STRONG, "#d08a00", NEGATIVE, GRAY
MODE_AXES: dict[str, Any] = {"xlabel": "decoder mode", "ylabel": "encoder mode"}
_MOST_WRITTEN = 12


def heat_map(
    axes: Axes,
    values: ArrayLike,
    label: str,
    *,
    limit: float | None = 1.0,
    signed: bool = True,
    written: bool = True,
    **text: Any,
) -> None:
    """Rows and columns count from 1. A `limit` of None is the largest value."""
    matrix = np.asarray(values)
    rows, columns = matrix.shape
    top = limit or float(np.abs(np.nan_to_num(matrix)).max()) or 1.0
    image = axes.imshow(
        matrix,
        cmap="RdBu_r" if signed else "Greens",
        vmin=-top * signed,
        vmax=top,
        extent=(0.5, columns + 0.5, rows + 0.5, 0.5),
        aspect="auto",
        interpolation="none",
    )
    ticks = [-1, 0, 1] if signed and top == 1 else None
    axes.figure.colorbar(image, ax=axes, ticks=ticks, fraction=0.05).set_label(label)
    if written and max(rows, columns) <= _MOST_WRITTEN:
        for (j, k), value in np.ndenumerate(matrix):
            color = "white" if abs(value) > 0.6 * top else INK
            number = f"{value:z.2f}".replace("-", "−")
            style = {"color": color, "fontsize": 7.5, "in_layout": False}
            axes.text(k + 1, j + 1, number, ha="center", va="center", **style)
    axes.set(**text)
    axes.xaxis.set_major_locator(whole_ticks())
    axes.yaxis.set_major_locator(whole_ticks())


def bars(axes: Axes, series: Mapping[str, ArrayLike], **text: Any) -> None:
    """A group of bars for each mode."""
    width = 0.8 / len(series)
    for place, ((name, values), color) in enumerate(zip(series.items(), SERIES, strict=False)):
        heights = np.asarray(values)
        centers = np.arange(1, len(heights) + 1) - 0.4 + (place + 0.5) * width
        axes.bar(centers, heights, 0.92 * width, color=color, label=name)
    axes.axhline(0, color=INK, linewidth=0.8)
    finish(axes, legend=len(series) > 1, **{"xlabel": "mode"} | text)
    axes.xaxis.set_major_locator(whole_ticks())


def finish(axes: Axes, *, legend: bool = False, **text: Any) -> None:
    axes.set(**text)
    axes.spines[["top", "right"]].set_visible(False)
    if legend:
        slanted = [len(own.get_text()) for own in axes.get_xticklabels() if own.get_rotation()]
        points = max(32, 24 + 5.2 * max(slanted, default=0))  # below the ticks' labels
        below = axes.transAxes + ScaledTranslation(0, -points / 72, axes.figure.dpi_scale_trans)
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        axes.legend(frameon=False, fontsize=8.5, ncols=3, **place)


def whole_ticks() -> MaxNLocator:
    return MaxNLocator(nbins=12, integer=True, min_n_ticks=1)

"""The three pictures of a routing, each drawn on axes that the caller provides."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from rjax.report.marks import (
    GRAY,
    INK,
    MODE_AXES,
    NEGATIVE,
    POSITIVE,
    STRONG,
    heat_map,
    whole_ticks,
)
from rjax.routing.results import Summary
from rjax.stats.evidence import Evaluation
from rjax.stats.intervals import Intervals

_MOST_LABELED = 16
_MOST_RIBBONS = 400
_MOST_HATCHED = 64


class Side(NamedTuple):
    """The encoder or the decoder. Without held-out evidence, no mode is greyed."""

    title: str
    symbol: str
    fitted: np.ndarray
    held_out: np.ndarray | None
    significant: np.ndarray

    @property
    def top(self) -> float:
        """What a full bar stands for. A causal τ is no correlation, and may have any size."""
        largest = float(np.nan_to_num(self.fitted).max())
        return (largest or 1) if self.title.startswith("Causal") else 1

    @property
    def colors(self) -> list[str]:
        return [STRONG if flag else GRAY for flag in self.significant]


def unvalidated(title: str, symbol: str, fitted: ArrayLike) -> Side:
    return Side(title, symbol, np.asarray(fitted), None, np.ones(np.shape(fitted), bool))


def sides(routing: Summary, evidence: Evaluation | None) -> tuple[Side, Side]:
    encoder = unvalidated("Encoder, X → H", "σ", routing.sigma)
    decoder = unvalidated(f"{routing.kind.capitalize()} decoder, H → Y", "τ", routing.tau)
    if evidence is None:
        return encoder, decoder
    first, second = map(np.asarray, evidence.significant())
    return (
        encoder._replace(held_out=np.asarray(evidence.encoder), significant=first),
        decoder._replace(held_out=np.asarray(evidence.decoder), significant=second),
    )


def draw_flow(axes: Axes, routing: Summary, encoder: Side, decoder: Side) -> None:
    """Bars for σ and τ, joined by ribbons as wide as |R|."""
    matrix = np.asarray(routing.R)
    heights = [-(np.arange(count) + 0.5) / count for count in matrix.shape]
    for side, height, edge, outward in ((encoder, heights[0], 0, -1), (decoder, heights[1], 1, 1)):
        lengths = outward * 0.32 * side.fitted / side.top
        thickness = 0.6 / max(len(height), 6)
        axes.barh(height, lengths, thickness, left=edge, color=side.colors, zorder=3)
        if len(height) <= _MOST_LABELED:
            for number, (level, value) in enumerate(zip(height, side.fitted, strict=True), 1):
                label = (
                    f"{side.symbol}{number}  {value:{'.2f' if 0.1 <= side.top < 100 else '.2g'}}"
                )
                align = "right" if outward < 0 else "left"
                axes.text(edge + outward * 0.35, level, label, ha=align, va="center", fontsize=9)

    along = np.linspace(0, 1, 24)
    ease = along**2 * (3 - 2 * along)
    strongest = np.argsort(np.abs(matrix), axis=None)[-_MOST_RIBBONS:]
    sources, targets = np.unravel_index(strongest, matrix.shape)
    values, shown = matrix[sources, targets], encoder.significant[sources]
    shown = shown & decoder.significant[targets]
    starts, ends = heights[0][sources, None], heights[1][targets, None]
    curves = np.stack(np.broadcast_arrays(along, starts + ease * (ends - starts)), -1)
    colors = to_rgba_array(np.where(shown, np.where(values > 0, POSITIVE, NEGATIVE), GRAY))
    colors[:, 3] = np.fmin(0.12 + np.abs(values), 0.85)
    widths, order = 120 / max(*matrix.shape, 6) * np.abs(values), np.argsort(shown, stable=True)
    ribbons = LineCollection(list(curves[order]), colors=colors[order], linewidths=widths[order])
    axes.add_collection(ribbons, autolim=False)

    for position, text in ((-0.16, "X → H"), (0.5, "R, inside H"), (1.16, "H → Y")):
        axes.text(position, 0.02, text, ha="center", va="bottom", fontweight="bold")
    axes.set(xlim=(-0.68, 1.68), ylim=(-1, 0.08))
    axes.set_axis_off()


def draw_matrix(axes: Axes, routing: Summary, ends: Intervals | None = None) -> None:
    """R as a heat map, with a dashed frame around the rows or columns of each block of ties.

    An entry whose interval holds 0 is hatched.
    """
    matrix = np.asarray(routing.R)
    rows, columns = matrix.shape
    heat_map(axes, matrix, "R", **MODE_AXES)
    if ends is not None:
        unsure = np.ma.masked_equal((ends.R[0] * ends.R[1] <= 0) & (matrix != 0), False)
        edges = np.arange(columns + 1) + 0.5, np.arange(rows + 1) + 0.5
        if max(rows, columns) <= _MOST_HATCHED:
            axes.pcolor(
                *edges, unsure, hatch="///", facecolor="none", edgecolor="#0003", linewidth=0
            )
    frames = [((0.5, a + 0.5), columns, n) for a, n in _blocks(routing.encoder.blocks)]
    frames += [((a + 0.5, 0.5), n, rows) for a, n in _blocks(routing.decoder.blocks)]
    for number, frame in enumerate(frames):
        style = {"fill": False, "edgecolor": INK, "linestyle": "--", "linewidth": 1.6}
        axes.add_patch(Rectangle(*frame, clip_on=False, gid=f"tied-block-{number}", **style))


def draw_spectrum(axes: Axes, side: Side) -> None:
    """In-sample strengths in outline, beside the held-out correlations."""
    modes = np.arange(1, len(side.fitted) + 1)
    lowest = 0.0
    if side.held_out is None:
        axes.bar(modes, side.fitted, 0.7, color=STRONG)
        axes.set_ylabel(f"in-sample {side.symbol}")
    else:
        axes.bar(modes - 0.2, side.fitted, 0.36, color="white", edgecolor=side.colors)
        axes.bar(modes + 0.2, np.nan_to_num(side.held_out), 0.36, color=side.colors)
        untestable = modes[np.isnan(side.held_out)]
        axes.plot(untestable + 0.2, np.full(len(untestable), 0.04), "x", color=INK)
        keys = {
            f"in-sample {side.symbol}": Rectangle(
                (0, 0), 1, 1, facecolor="white", edgecolor=STRONG
            ),
            "held-out correlation": Rectangle((0, 0), 1, 1, color=STRONG),
            "not significant": Rectangle((0, 0), 1, 1, color=GRAY),
            **(
                {"not testable": Line2D([], [], ls="", marker="x", c=INK)}
                if len(untestable)
                else {}
            ),
        }
        placing = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "ncols": 2}
        axes.legend(keys.values(), keys, frameon=False, fontsize=8.5, **placing)
        lowest = min(0.0, float(np.nan_to_num(side.held_out).min()) * 1.1)
    axes.axhline(0, color=INK, linewidth=0.8)
    axes.set(
        title=side.title,
        xlabel="mode",
        xlim=(0.4, len(modes) + 0.6),
        ylim=(lowest, 1.03 * side.top),
    )
    axes.xaxis.set_major_locator(whole_ticks())
    axes.spines[["top", "right"]].set_visible(False)


def _blocks(firsts: ArrayLike) -> Iterator[tuple[int, int]]:
    """The first mode and the size of each block with more than one mode."""
    starts, sizes = np.unique(np.asarray(firsts), return_counts=True)
    return zip(starts[sizes > 1].tolist(), sizes[sizes > 1].tolist(), strict=True)

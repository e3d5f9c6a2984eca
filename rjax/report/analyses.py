"""Pictures of what follows from one routing."""

from typing import Any

import numpy as np
from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle

from rjax.calculus.ablation import Ablation
from rjax.calculus.attribution import Attribution
from rjax.calculus.linearity import NonlinearGain
from rjax.calculus.truncation import Truncation
from rjax.report.marks import INK, MODE_AXES, STRONG, bars, finish, heat_map, whole_ticks
from rjax.stats.blocks import BlockMass
from rjax.stats.intervals import Intervals
from rjax.stats.selection import Selection


def draw_attribution(figure: FigureBase, found: Attribution) -> None:
    paths, encoder, decoder = figure.subplots(1, 3)
    heat_map(paths, found.paths, "σRτ", limit=None, **MODE_AXES)
    bars(encoder, {"": found.encoder}, xlabel="encoder mode", ylabel="share of (σRτ)²")
    bars(decoder, {"": found.decoder}, xlabel="decoder mode", ylabel="share of (σRτ)²")


def draw_truncation(figure: FigureBase, found: Truncation) -> None:
    axes = figure.add_subplot()
    title = f"Error {found.error:.3f}; the top modes leave {found.top_error:.3f}"
    heat_map(axes, found.paths, "σRτ", limit=None, title=title, **MODE_AXES)
    for row in found.encoder:
        for column in found.decoder:
            corner = float(column) + 0.5, float(row) + 0.5
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=INK, linewidth=2))


def draw_gain(figure: FigureBase, found: NonlinearGain) -> None:
    for axes, side in zip(figure.subplots(1, 2), ("encoder", "decoder"), strict=True):
        fits = {name: getattr(getattr(found, name), side) for name in ("linear", "nonlinear")}
        bars(axes, fits, title=side.capitalize(), ylabel="held-out correlation")


def draw_block_mass(figure: FigureBase, found: BlockMass) -> None:
    text: dict[str, Any] = {"xlabel": "output block", "ylabel": "input block"}
    heat_map(
        figure.add_subplot(), found.shares, "share of (σRτ)²", limit=None, signed=False, **text
    )


def draw_ablation(figure: FigureBase, found: Ablation) -> None:
    series = {"modes": found.modes, "whitened": found.whitened.mean(0)}
    series |= {"isotropic": found.isotropic.mean(0), "intact": found.intact}
    flat = {name: np.atleast_1d(values) for name, values in series.items()}
    bars(figure.add_subplot(), flat, xlabel="entry of the measure", ylabel="measure")


def draw_intervals(figure: FigureBase, found: Intervals) -> None:
    (sigma, tau), (angles, routing) = figure.subplots(2, 2)
    for axes, label, ends, top in (
        (sigma, "σ", found.sigma, 1),
        (tau, "τ", found.tau, max(1.0, float(np.nan_to_num(found.tau).max()))),
        (angles, "principal angle, degrees", np.degrees(found.principal_angles), 90),
    ):
        low, high = np.asarray(ends)
        places = np.arange(1, len(low) + 1)
        axes.errorbar(places, (low + high) / 2, (high - low) / 2, ls="", color=STRONG, capsize=5)
        axes.set(xlim=(0.4, len(low) + 0.6), ylim=(0, 1.03 * top))
        finish(axes, xlabel="mode", ylabel=label, title=f"{found.level:.0%} intervals")
        axes.xaxis.set_major_locator(whole_ticks())
    heat_map(routing, (found.R[1] - found.R[0]) / 2, "half-width of R", signed=False, **MODE_AXES)


def draw_selection(figure: FigureBase, found: Selection) -> None:
    axes, label = figure.add_subplot(), "mean held-out correlation"
    heat_map(axes, found.scores, label, limit=None, signed=False, xlabel="ridge", ylabel="kernel")

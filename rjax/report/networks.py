"""Pictures of what a trained network holds."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rjax.report.content import BeliefGeometry, Circuit, Curves
from rjax.report.marks import GRAY, INK, NEGATIVE, POSITIVE, STRONG
from rjax.stats.controls import Probes
from rjax.stats.fourier import CosineFit

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_MOST_POLYGONS = 7


def draw_accuracy(axes: Axes, curves: Curves) -> None:
    for name, color in (("train", GRAY), ("test", STRONG)):
        axes.plot(curves.steps, curves.history[f"{name}_accuracy"], color=color, label=name, lw=2)
    axes.set(xlabel="step", ylabel="accuracy", xscale="log", ylim=(-0.02, 1.03))
    _finish(axes)


def draw_loss(axes: Axes, curves: Curves) -> None:
    axes.plot(curves.steps, curves.history["loss"], color=STRONG, label="network", lw=2)
    if curves.optimum is not None:
        axes.axhline(curves.optimum, color=INK, ls="--", lw=1, label="the best possible")
    axes.set(xlabel="step", ylabel="cross-entropy, nats")
    _finish(axes)


def draw_cosines(axes: Axes, fit: CosineFit) -> None:
    frequencies, keys = 1 + np.arange(len(fit.shares)), fit.key_frequencies()
    axes.bar(frequencies, fit.shares, color=[STRONG if f in keys else GRAY for f in frequencies])
    axes.set(xlabel="frequency", ylabel="share of the logits' variance")
    axes.xaxis.set_major_locator(_frequency_ticks())
    axes.spines[["top", "right"]].set_visible(False)


def draw_polygons(figure: Figure, p: int, frequencies: np.ndarray, circuits: list[Circuit]) -> None:
    """Each pair at its probed position, coloured by the vertex where it belongs."""
    shown = frequencies[:_MOST_POLYGONS] if len(frequencies) else [1]
    grid = figure.subplots(len(circuits), len(shown), squeeze=False)
    sums, around = np.indices((p, p)).sum(0).ravel(), 2 * np.pi * np.arange(p + 1) / p
    for row, circuit in zip(grid, circuits, strict=True):
        for axes, frequency in zip(row, shown, strict=True):
            points = np.asarray(circuit.polygons.predictions)[:, frequency - 1]
            axes.plot(np.cos(around), np.sin(around), color=GRAY, lw=0.7, zorder=0)
            colors = {"c": sums * frequency % p, "cmap": "hsv", "vmin": 0, "vmax": p}
            axes.scatter(*points.T, s=4, lw=0, rasterized=True, **colors)
            score = float(circuit.polygons.polygons[frequency - 1])
            axes.set_title(f"ω = {frequency},  R² {score:z.3f}".replace("-", "−"), fontsize=10)
            axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect=1, xticks=[], yticks=[])
            axes.set_frame_on(False)
        row[0].set_ylabel(circuit.name, fontweight="bold")


def draw_polygon_scores(axes: Axes, circuits: list[Circuit]) -> None:
    for circuit, offset, color in zip(circuits, (-0.2, 0.2), (STRONG, GRAY), strict=True):
        scores = np.asarray(circuit.polygons.polygons)
        label = f"{circuit.name}; simplex R² {circuit.polygons.simplex:z.2f}".replace("-", "−")
        axes.bar(1 + np.arange(len(scores)) + offset, scores, 0.38, color=color, label=label)
    axes.axhline(0, color=INK, lw=0.8)
    axes.set(xlabel="frequency", ylabel="held-out R² of its polygon")
    axes.xaxis.set_major_locator(_frequency_ticks())
    _finish(axes, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def draw_blocks(figure: Figure, circuits: list[Circuit]) -> None:
    """On one scale, which is a square root so that small shares still show."""
    scale = PowerNorm(0.5, 0, max(circuit.blocks.max() for circuit in circuits))
    grid = figure.subplots(1, len(circuits), squeeze=False)[0]
    for axes, circuit in zip(grid, circuits, strict=True):
        edge = len(circuit.blocks) + 0.5
        extent = (0.5, edge, edge, 0.5)
        axes.imshow(circuit.blocks, "Greens", scale, extent=extent, interpolation="none")
        title = f"{circuit.name}: {circuit.same_frequency_share:.0%} keeps its frequency"
        axes.set(title=title, xlabel="frequency in the logits", ylabel="frequency in the input")
        axes.xaxis.set_major_locator(_frequency_ticks())
        axes.yaxis.set_major_locator(_frequency_ticks())
    bar = figure.colorbar(grid[0].images[0], ax=grid.tolist(), format=PercentFormatter(1, 0))
    bar.set_label("share of (σRτ)²")


def draw_beliefs(figure: Figure, found: BeliefGeometry) -> None:
    """Beliefs over three states, in the triangle. Red, green and blue are the true belief."""
    clouds = {"true beliefs": found.beliefs} | found.probed
    for axes, (title, cloud) in zip(figure.subplots(1, len(clouds)), clouds.items(), strict=True):
        axes.fill(*_CORNERS.T, fill=False, edgecolor=GRAY, lw=0.8)
        colors = np.clip(found.beliefs, 0, 1) * [1, 0.8, 1]
        axes.scatter(*(cloud @ _CORNERS).T, c=colors, s=2, lw=0, rasterized=True)
        axes.set(title=title, xlim=(-0.08, 1.08), ylim=(-0.1, 0.96), aspect=1)
        axes.set_axis_off()


def draw_probes(axes: Axes, probes: Probes) -> None:
    places = np.arange(len(probes.layers))
    for label, scores, color in (
        ("trained", probes.r2, STRONG),
        ("untrained", probes.untrained, POSITIVE),
        ("decoy targets", probes.decoy, NEGATIVE),
        ("shuffled targets", probes.shuffled, GRAY),
    ):
        axes.plot(places, np.atleast_2d(scores)[-1], "o-", color=color, label=label, ms=4)
    axes.axhline(float(probes.ngram), color=INK, ls="--", lw=1, label="last tokens alone")
    axes.axhline(float(probes.next_token), color=INK, ls=":", lw=1, label="next-token alone")
    names = [name.replace("$", r"\$") for name in probes.layers]
    axes.set_xticks(places, names, rotation=20, ha="right", fontsize=8)
    axes.set_ylabel("held-out R²")
    _finish(axes, ncols=2)


def _finish(axes: Axes, **placing: Any) -> None:
    axes.legend(frameon=False, fontsize=9, **placing)
    axes.spines[["top", "right"]].set_visible(False)


def _frequency_ticks() -> MaxNLocator:
    return MaxNLocator(nbins=16, integer=True)

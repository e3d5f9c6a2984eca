"""Pictures of routings across layers and across bandwidths."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from rjax.calculus.depth import Depth
from rjax.calculus.persistence import Persistence
from rjax.report.marks import GRAY, INK, SERIES, STRONG, finish, whole_ticks


def draw_by_layer(axes: Axes, spectra: ArrayLike, **text: Any) -> None:
    """A line for each mode, darkest for the first."""
    columns = np.asarray(spectra).T
    layers = np.arange(1, columns.shape[1] + 1)
    for values, shade in zip(columns, np.linspace(1, 0.35, len(columns)), strict=True):
        axes.plot(layers, values, "o-", color=colormaps["BuGn"](shade), markersize=3, linewidth=1.2)
    axes.set_ylim(bottom=min(0, float(np.nan_to_num(columns).min())))
    finish(axes, xlabel="layer", **text)
    axes.xaxis.set_major_locator(whole_ticks())


def draw_depth(figure: FigureBase, found: Depth) -> None:
    (sigma, encoder, rotation), (tau, decoder, kappa) = figure.subplots(2, 3)
    plain, steps = found.unwhitened, np.arange(2, len(found.sigma) + 1)
    draw_by_layer(sigma, found.sigma, title="Encoder", ylabel="in-sample σ")
    draw_by_layer(tau, found.tau, title="Decoder", ylabel="in-sample τ")
    for axes, name, values, bound in (
        (encoder, "Encoder", plain.encoder, plain.encoder_bound),
        (decoder, "Decoder", plain.decoder, plain.decoder_bound),
    ):
        axes.plot(steps, bound[:, 0], "_", color=INK, markersize=14, label="bound on mode 1")
        draw_by_layer(axes, values, title=f"{name}, unwhitened", ylabel="singular value")
        finish(axes, legend=True)

    rotation.bar(steps, np.degrees(found.rotation), 0.6, color=STRONG)
    rotation.set_ylim(0, max(90.0, np.degrees(np.nan_to_num(found.rotation)).max()))
    finish(rotation, title="Rotation of R", ylabel="degrees")
    kappa.set_prop_cycle(color=SERIES)
    for slack, values in zip(plain.slacks, plain.kappa.T, strict=True):
        kappa.plot(steps, values, "o-", markersize=4, label=f"slack {slack:.2g}")
    kappa.axhline(1, color=GRAY, linestyle="--")
    kappa.set_ylim(bottom=0)
    finish(kappa, legend=True, title="Data-processing constant", ylabel="κ")
    for axes in (rotation, kappa):
        axes.set(xlabel="step into layer", xlim=(1.4, steps[-1] + 0.6))
        axes.xaxis.set_major_locator(whole_ticks())


def draw_persistence(figure: FigureBase, found: Persistence) -> None:
    """Each mode is a dot, joined to its partner at the next scale if both are significant."""
    scales = np.asarray(found.scales)
    sides = ("Encoder", found.encoder), ("Decoder", found.decoder)
    for axes, (title, tracks) in zip(figure.subplots(1, 2, sharey=True), sides, strict=True):
        heights, alive = np.asarray(tracks.held_out), np.asarray(tracks.significant)
        for s, j in np.argwhere(alive[:-1]):
            partner, presence = (
                int(tracks.partners[s, j, s + 1]),
                float(tracks.presence[s, j, s + 1]),
            )
            if alive[s + 1, partner]:
                ends = heights[s, j], heights[s + 1, partner]
                axes.plot(scales[s : s + 2], ends, color=STRONG, alpha=presence)
        places = np.broadcast_to(scales[:, None], heights.shape)
        axes.scatter(places[alive], heights[alive], 18, STRONG, label="significant", zorder=3)
        axes.scatter(places[~alive], heights[~alive], 18, GRAY, label="not significant")
        axes.set_xscale("log", base=2)
        text = {"xlabel": "bandwidth on H, as a multiple", "ylabel": "held-out correlation"}
        finish(axes, legend=True, title=title, **text)

"""Pictures of two or more systems."""

from typing import Any

import numpy as np
from matplotlib.figure import FigureBase

from rjax.calculus.algorithms import AlgorithmComparison
from rjax.calculus.comparison import Comparison
from rjax.calculus.translation import Translation
from rjax.report.marks import MODE_AXES, POSITIVE, bars, heat_map


def draw_spectra(figure: FigureBase, found: Comparison) -> None:
    sides = ("Encoder, X → H", "σ", found.sigma), ("Decoder, H → Y", "τ", found.tau)
    for axes, (title, symbol, values) in zip(figure.subplots(1, 2), sides, strict=True):
        bars(axes, dict(zip("AB", values, strict=True)), title=title, ylabel=f"in-sample {symbol}")


def draw_overlaps(figure: FigureBase, found: Comparison) -> None:
    sides = ("Input modes", found.input_overlap), ("Output modes", found.output_overlap)
    for axes, (title, values) in zip(figure.subplots(1, 2), sides, strict=True):
        heat_map(axes, values, "cosine", title=title, xlabel="mode of B", ylabel="mode of A")


def draw_routings(figure: FigureBase, found: Comparison) -> None:
    sides = ("A", found.R[0]), ("B, aligned to the modes of A", found.aligned_R)
    for axes, (title, values) in zip(figure.subplots(1, 2), sides, strict=True):
        heat_map(axes, values, "R", title=title, **MODE_AXES)


def draw_comparison(figure: FigureBase, found: Comparison) -> None:
    levels = draw_spectra, draw_overlaps, draw_routings
    for part, draw in zip(figure.subfigures(3, squeeze=False).flat, levels, strict=True):
        draw(part, found)


def draw_all_pairs(figure: FigureBase, found: Comparison) -> None:
    panels = {"d_IO": found.distance, "routing distance": found.routing_distance}
    panels["1 − CKA"] = 1 - found.similarity.cka
    for axes, (name, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        limit = max(float(np.max(values)), 0.1)  # so that rounding does not look like a difference
        heat_map(axes, values, "", limit=limit, signed=False, title=name, xlabel="system")


def draw_translation(figure: FigureBase, found: Translation) -> None:
    gaps, stitched, native = figure.subplots(1, 3)
    sources = {"X": found.from_input, "H": found.from_hidden, "T(H)": found.from_translated}
    bars(gaps, sources, title="With the target's output", ylabel="held-out correlation")
    heat_map(stitched, found.R, "R", title="Stitched", **MODE_AXES)
    heat_map(native, found.native_R, "R", title="The target, to itself", **MODE_AXES)


def draw_algorithms(figure: FigureBase, found: AlgorithmComparison) -> None:
    axes = figure.add_subplot()
    text: dict[str, Any] = {
        "xlabel": "step of B",
        "ylabel": "step of A",
        "title": f"Distance {found.distance:.3f}",
    }
    heat_map(axes, found.costs, "cost", limit=None, signed=False, written=False, **text)
    rows, columns = np.nonzero(np.asarray(found.path))
    axes.plot(columns + 1, rows + 1, "o-", color=POSITIVE, markersize=4)

"""What a report holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.calculus.comparison import Comparison
from rjax.calculus.depth import Depth
from rjax.causal.traces import Findings
from rjax.causal.variable_effects import Effects
from rjax.routing.advice import spelled
from rjax.solvers.interface import Relative
from rjax.stats.controls import Probes
from rjax.stats.evidence import Validation
from rjax.stats.fourier import CosineFit, Polygons
from rjax.stats.intervals import Intervals
from rjax.stats.sweep import Sweep

TOP_ROWS = 50
_LEFT_OUT = {"intervals": "the intervals", "depth": "the spectra by depth"}


class Example(NamedTuple):
    """One row that scores high or low on a mode.

    `context` is the text that leads up to it, and `repeats` counts its label in the top rows.
    """

    label: str
    context: str
    place: str
    score: float
    repeats: int


class Extremes(NamedTuple):
    highest: list[Example]
    lowest: list[Example]


class Layer(NamedTuple):
    """`counts` are the fitted and held-out rows of a file, whose `validation` lists none."""

    name: str
    validation: Validation
    warnings: list[str]
    encoder_rows: list[Extremes]
    decoder_rows: list[Extremes]
    intervals: Intervals | None = None
    counts: tuple[int, int] | None = None

    @property
    def rows(self) -> tuple[int, int]:
        """The numbers of fitted and of held-out rows."""
        return self.counts or (len(self.validation.fitted_rows), len(self.validation.held_out_rows))


class DepthView(NamedTuple):
    """`rows` is how many of the fitted rows gave the unwhitened spectra."""

    depth: Depth
    rows: int


class GridView(NamedTuple):
    """A sweep with its held-out correlations. `shown` is the scale and ridge of the layers."""

    sweep: Sweep
    scales: list[float]
    ridges: list[float | Relative | None]
    shown: tuple[int, int]

    def means(self) -> list[np.ndarray]:
        """Each side's mean held-out correlation; NaN in a cell that did not converge."""
        assert self.sweep.held_out is not None
        sides = map(np.asarray, (self.sweep.held_out.encoder, self.sweep.held_out.decoder))
        return [np.where(self.sweep.converged, side.mean(-1), np.nan) for side in sides]

    def ridge_names(self) -> list[str]:
        def name(ridge: float | Relative | None) -> str:
            if isinstance(ridge, Relative):
                return f"{ridge.rho:g} relative"
            return "default" if ridge is None else f"λ = {ridge:g}"

        return list(map(name, self.ridges))


class Curves(NamedTuple):
    """The log of one training run."""

    steps: np.ndarray
    history: dict[str, np.ndarray]
    optimum: float | None


class Circuit(NamedTuple):
    """One network that adds modulo p. `blocks` is from `frequency_blocks`."""

    name: str
    polygons: Polygons
    blocks: np.ndarray

    @property
    def same_frequency_share(self) -> float:
        return float(np.trace(self.blocks))


class Grokking(NamedTuple):
    """`effects` are those of each frequency of a + b in the trained network, by its number."""

    p: int
    curves: Curves
    cosines: CosineFit
    circuits: list[Circuit]
    effects: Effects


class BeliefGeometry(NamedTuple):
    """`beliefs` are true, as rows; `probed` has them as read from `layer` of each network."""

    curves: Curves
    probes: Probes
    layer: str
    beliefs: np.ndarray
    probed: dict[str, np.ndarray]
    trace: Findings


class Report(NamedTuple):
    settings: dict[str, Any]
    layers: list[Layer]
    findings: Grokking | BeliefGeometry | None = None
    depth: DepthView | None = None
    grid: GridView | None = None

    @property
    def streaming_note(self) -> str | None:
        """That the file was streamed, and what that changes."""
        if not (streamed := self.settings.get("streamed")):
            return None
        left_out = " and ".join(_LEFT_OUT[part] for part in streamed["left_out"])
        return (
            "The file was streamed. "
            + (f"That leaves out {left_out}, which need the rows in memory. " if left_out else "")
            + "The held-out correlations use every held-out row, and the p-values at most "
            f"{streamed['tested_rows']:,} of them."
        )


class LayerMap(NamedTuple):
    """The linear CKA of each layer of one system with each of another, on this many `rows`."""

    first: list[str]
    second: list[str]
    cka: np.ndarray
    rows: int


class ComparisonReport(NamedTuple):
    settings: dict[str, Any]
    comparison: Comparison
    warnings: list[str]
    layers: LayerMap | None = None


class TraceReport(NamedTuple):
    """`tokens` has the text of each position of each sequence; `notes` are on reading the texts."""

    trace: Findings
    tokens: Any = None
    notes: Sequence[str] = ()

    @property
    def warnings(self) -> list[str]:
        return [*self.notes, *spelled(self.trace.sentences(), command=True)]

"""What a report holds."""

from typing import Any, NamedTuple

import numpy as np

from rjax.calculus import Comparison, Depth
from rjax.stats import CosineFit, Intervals, Polygons, Probes
from rjax.stats.validate import Validation

TOP_ROWS = 50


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
    name: str
    validation: Validation
    warnings: list[str]
    encoder_rows: list[Extremes]
    decoder_rows: list[Extremes]
    intervals: Intervals | None = None


class DepthView(NamedTuple):
    """`rows` is how many of the fitted rows gave the unwhitened spectra."""

    depth: Depth
    rows: int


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
    p: int
    curves: Curves
    cosines: CosineFit
    circuits: list[Circuit]


class BeliefGeometry(NamedTuple):
    """`beliefs` are true, as rows; `probed` has them as read from `layer` of each network."""

    curves: Curves
    probes: Probes
    layer: str
    beliefs: np.ndarray
    probed: dict[str, np.ndarray]


class Report(NamedTuple):
    settings: dict[str, Any]
    layers: list[Layer]
    findings: Grokking | BeliefGeometry | None = None
    depth: DepthView | None = None


class ComparisonReport(NamedTuple):
    settings: dict[str, Any]
    comparison: Comparison
    warnings: list[str]

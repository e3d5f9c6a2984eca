"""Which picture goes with which result."""

from collections.abc import Callable
from typing import Any

import jax
from matplotlib.figure import FigureBase

from rjax.calculus.ablation import Ablation
from rjax.calculus.algorithms import AlgorithmComparison
from rjax.calculus.attribution import Attribution
from rjax.calculus.comparison import Comparison
from rjax.calculus.depth import Depth
from rjax.calculus.linearity import NonlinearGain
from rjax.calculus.persistence import Persistence
from rjax.calculus.translation import Translation
from rjax.calculus.truncation import Truncation
from rjax.causal.circuits import Circuit
from rjax.causal.maps import Map
from rjax.causal.rankings import Ranking
from rjax.causal.traces import Findings
from rjax.causal.variable_effects import Effects
from rjax.causal.verdicts import Interchange
from rjax.report import analyses, comparisons, figures, grids, networks, paths, series, usage
from rjax.routing.results import CCA, Summary
from rjax.stats.blocks import BlockMass
from rjax.stats.controls import Probes
from rjax.stats.evidence import Validation
from rjax.stats.intervals import Intervals
from rjax.stats.selection import Selection
from rjax.stats.sweep import Sweep

Picture = tuple[Callable[[FigureBase, Any], None], tuple[float, float]]
_ONE, _ROW, _GRID = (6.0, 4.2), (11.0, 3.8), (11.0, 7.5)


def _draw_routing(figure: FigureBase, result: Summary | Validation) -> None:
    fitted = result.routing if isinstance(result, Validation) else result
    axes = figure.subplots(2, 2)
    sides = figures.sides(fitted, result if isinstance(result, Validation) else None)
    figures.draw_flow(axes[0, 0], fitted, *sides)
    figures.draw_matrix(axes[0, 1], fitted)
    for place, side in zip(axes[1], sides, strict=True):
        figures.draw_spectrum(place, side)


def _draw_pair(figure: FigureBase, result: CCA) -> None:
    side = figures.unvalidated("Kernel CCA", "σ", result.correlations)
    figures.draw_spectrum(figure.add_subplot(), side)


# With the number of axes that the first field has in a single result.
_PICTURES: dict[type, tuple[Picture, int]] = {
    Sweep: ((grids.draw_sweep, (9.0, 7.0)), 4),
    Summary: ((_draw_routing, _GRID), 1),
    Validation: ((_draw_routing, _GRID), 1),
    CCA: ((_draw_pair, (5.0, 3.2)), 1),
    Intervals: ((analyses.draw_intervals, _GRID), 2),
    Selection: ((analyses.draw_selection, _ONE), 2),
    Attribution: ((analyses.draw_attribution, _ROW), 2),
    Truncation: ((analyses.draw_truncation, _ONE), 1),
    NonlinearGain: ((analyses.draw_gain, _ROW), 1),
    BlockMass: ((analyses.draw_block_mass, _ONE), 2),
    Comparison: ((comparisons.draw_comparison, (11.0, 11.0)), 2),
    Translation: ((comparisons.draw_translation, _ROW), 1),
    AlgorithmComparison: ((comparisons.draw_algorithms, _ONE), 2),
    Depth: ((series.draw_depth, _GRID), 2),
    Persistence: ((series.draw_persistence, _ROW), 1),
}


def picture_of(result: Any) -> Picture:
    if isinstance(result, Ranking) and result:
        return usage.draw_ranking, (7.0, 1.6 + 0.22 * min(len(result), 20))
    if isinstance(result, Circuit):
        width, height = paths.size_of(list(result.kept[: paths.MOST_EDGES]))
        return paths.draw_circuit_and_faithfulness, (width * 5 / 3, height)
    if isinstance(result, Map):
        return paths.draw_map, _ONE
    if traces := _traces_in(result):
        size = 4.6 * len(traces), 3.4 * len(usage.variables_of(traces))
        return (lambda figure, _: usage.draw_traces(figure, traces)), size
    if isinstance(result, Findings):
        count = len(next(iter(result.layers.values())).effects.used)
        return usage.draw_trace, _GRID if count > 2 else _ROW if count else _ONE
    if isinstance(result, Effects | Interchange):
        return (usage.draw_effects if isinstance(result, Effects) else usage.draw_interchange), _ONE
    if isinstance(result, Probes):
        return (lambda figure, probes: networks.draw_probes(figure.add_subplot(), probes)), _ONE
    if isinstance(result, Ablation):
        if (
            not isinstance(result.modes, jax.Array)
            or result.modes.ndim > 1
            or result.moved.ndim > 1
        ):
            raise ValueError("result must be one ablation, whose measure is a number or a vector")
        return analyses.draw_ablation, _ONE
    if isinstance(result, Comparison) and result.distance.ndim == 2:
        return comparisons.draw_all_pairs, _ROW
    for kind, (picture, axes) in _PICTURES.items():
        if isinstance(result, kind):
            if jax.tree.leaves(result)[0].ndim != axes:
                raise ValueError("result is a batch of results; pick one with jax.tree.map")
            return picture
    raise ValueError(
        f"result must come from route, validate, cca or an analysis with a picture, "
        f"not {type(result).__name__}"
    )


def _traces_in(result: Any) -> dict[str, Findings]:
    """Return a dict or a list of traces by their titles, and nothing for any other result."""
    traces = list(result.values()) if isinstance(result, dict) else result
    if not isinstance(traces, list | tuple) or not all(isinstance(t, Findings) for t in traces):
        return {}
    numbered = (f"{n}. {found.settings['source']}" for n, found in enumerate(traces, 1))
    return dict(
        zip(map(str, result) if isinstance(result, dict) else numbered, traces, strict=True)
    )

"""Pictures of what a model uses: present beside used, scores of algorithms, and maps of layers."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from rjax.causal.estimates import Estimate
from rjax.causal.rankings import Contrast, Ranking
from rjax.causal.traces import Findings
from rjax.causal.trials import HOLDS
from rjax.causal.variable_effects import Effects
from rjax.causal.verdicts import Interchange
from rjax.numerics.words import shortened
from rjax.report.marks import GRAY, INK, NEGATIVE, STRONG, finish, heat_map
from rjax.sites.names import HEADS

PRESENT, USED = "#d08a00", STRONG
_MOST_LABELS, _MOST_VARIABLES = 32, 5
_MOST_RANKED = 20
_HEAD = re.compile(rf"(.*){re.escape(HEADS)}(\d+)(.*)")


def draw_trace(figure: FigureBase, found: Findings) -> None:
    """The layers as a whole, and the first few variables."""
    names = [None, *next(iter(found.layers.values())).effects.used][: 1 + _MOST_VARIABLES]
    columns = math.ceil(len(names) / math.ceil(len(names) / 3))
    for place, name in enumerate(names, 1):
        draw_present_and_used(
            figure.add_subplot(-(-len(names) // columns), columns, place), found, name
        )


def draw_traces(figure: FigureBase, traces: Mapping[str, Findings]) -> None:
    """A column for each trace, and a row for the whole layer and each of the first variables."""
    names = variables_of(traces)
    grid = figure.subplots(len(names), len(traces), sharey="row", squeeze=False)
    for row, name in zip(grid, names, strict=True):
        for axes, (title, found) in zip(row, traces.items(), strict=True):
            if name is None or name in next(iter(found.layers.values())).effects.used:
                draw_present_and_used(axes, found, name)
                axes.set_title(
                    f"{plain(title)}: {'the whole layer' if name is None else plain(name)}"
                )
            else:
                axes.set_axis_off()


def variables_of(traces: Mapping[str, Findings]) -> list[str | None]:
    firsts = (next(iter(found.layers.values())) for found in traces.values())
    names = dict.fromkeys(name for layer in firsts for name in layer.effects.used)
    return [None, *names][: 1 + _MOST_VARIABLES]


def draw_ranking(figure: FigureBase, found: Ranking) -> None:
    axes, top = figure.add_subplot(), dict(list(found.items())[:_MOST_RANKED])
    places, estimates = np.arange(len(top)), [each.estimate for each in top.values()]
    axes.barh(places, estimates, color=USED, label="from gradients")
    axes.hlines(places, [e.low for e in estimates], [e.high for e in estimates], INK, lw=1)
    swapped = [np.nan if each.swapped is None else each.swapped for each in top.values()]
    axes.plot(swapped, places, "D", c=PRESENT, ms=5, label="by a real swap")
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.set_yticks(places, list(map(plain, shortened(list(top)))), fontsize=8)
    axes.invert_yaxis()
    finish(axes, legend=True, title="The largest shares", xlabel="share of the change in Y")


def draw_present_and_used(axes: Axes, found: Findings, variable: str | None = None) -> None:
    def series(trace: Findings, field: str) -> list[Estimate]:
        layers = trace.layers.values()
        if variable is None:
            return [getattr(layer, field) for layer in layers]
        return [getattr(layer.effects, field)[variable] for layer in layers]

    for field, color in (("present", PRESENT), ("used", USED)):
        _curve(axes, series(found, field), field, color)
        if found.control is not None:
            axes.plot(
                series(found.control, field), "--", c=color, lw=1, label=f"{field}, untrained"
            )
    if variable is not None:
        axes.plot(series(found, "control"), ":", c=INK, lw=1, label="the noise of the fits")
    read = "correlation" if variable is None else "R²"
    title = "The whole layer" if variable is None else plain(variable)
    _along_layers(axes, found, title=title, ylabel=f"{read}, or share of the effect")


def draw_subspaces(axes: Axes, found: Findings) -> None:
    layers, count = found.layers.values(), found.settings["k"][1]
    _curve(axes, [layer.used for layer in layers], "all of it", GRAY)
    _curve(axes, [layer.by_modes for layer in layers], "causal modes", USED)
    _curve(axes, [layer.by_components for layer in layers], "principal components", NEGATIVE)
    _along_layers(
        axes, found, title=f"Swapping up to {count} directions", ylabel="share of the effect"
    )


def draw_sensitivity(axes: Axes, found: Findings) -> None:
    routings = [layer.causal for layer in found.layers.values()]
    axes.plot(np.array([r.decoder.total for r in routings]), "o-", c=GRAY, ms=4, label="all modes")
    axes.plot([np.sum(np.square(r.tau)) for r in routings], "o-", c=USED, ms=4, label="those kept")
    _name_layers(axes, list(found.layers))
    axes.set_ylim(bottom=0)
    finish(axes, legend=True, title="Sensitivity", ylabel="Σ τ² of the causal routing")


def draw_effects(figure: FigureBase, found: Effects) -> None:
    draw_effect_bars(figure.add_subplot(), found)


def draw_effect_bars(axes: Axes, found: Effects) -> None:
    series = {"present": found.present, "used": found.used, "the noise of the fits": found.control}
    _bars(
        axes,
        series,
        (PRESENT, USED, GRAY),
        title="Present beside used, on held-out rows",
        ylabel="R², or share of the effect",
    )


def draw_interchange(figure: FigureBase, found: Interchange) -> None:
    """Among several layers, the weakest score of each algorithm; else that of each variable."""
    axes, title = figure.add_subplot(), f"Verdict: {plain(found.verdict)}"
    algorithms, layers = (list(dict.fromkeys(each)) for each in zip(*found.trials, strict=True))
    axes.axhline(HOLDS, color=INK, ls="--", lw=1)
    if len(layers) == 1:
        scores = {
            f"{name}: {variable}": score
            for (name, _), trial in found.trials.items()
            for variable, score in trial.score.items()
        }
        _bars(axes, {"score": scores}, (USED,), title=title, ylabel="score")
        return
    for number, name in enumerate(algorithms):
        _curve(axes, [found.trials[name, n].weakest for n in layers], plain(name), f"C{number}")
    _name_layers(axes, layers)
    finish(axes, legend=True, title=title, ylabel="the weakest swap's score", ylim=(-0.25, 1.05))


def draw_heads(axes: Axes, values: Mapping[str, float], order: Sequence[str], label: str) -> None:
    """A row for each attention module, in the `order` of its heads."""
    places = [(found[1] + found[3], found[2]) for found in filter(None, map(_HEAD.match, order))]
    modules = list(dict.fromkeys(module for module, _ in places))
    table = np.full((len(modules), 1 + max(int(head) for _, head in places)), np.nan)
    for name, (module, head) in zip(order, places, strict=True):
        table[modules.index(module), int(head)] = values[name]
    heat_map(axes, table, label, limit=None, written=False, xlabel="head", ylabel="block")
    _name_cells(axes, modules, list(map(str, range(table.shape[1]))))


def draw_contrasts(axes: Axes, found: Mapping[str, Contrast], layers: Sequence[str]) -> None:
    _curve(axes, [found[name].estimate for name in layers], "from gradients", USED)
    checked = [(i, found[n].swapped) for i, n in enumerate(layers) if found[n].swapped is not None]
    axes.plot(*np.array(checked).reshape(-1, 2).T, "D", c=PRESENT, ms=5, label="by a real swap")
    _name_layers(axes, layers)
    finish(axes, legend=True, title="What each layer carries", ylabel="share of the change in Y")


def draw_similarity(
    axes: Axes, cka: np.ndarray, rows: Sequence[str], columns: Sequence[str]
) -> None:
    heat_map(axes, cka, "linear CKA", signed=False, xlabel="layer", ylabel="layer")
    _name_cells(axes, rows, columns)


def plain(name: str) -> str:
    """Matplotlib reads dollars as mathematics, and hides a label that starts with an underscore."""
    return str(name).replace("$", r"\$").replace("_", " _", str(name).startswith("_"))


def _curve(axes: Axes, values: Sequence[Estimate], label: str, color: str) -> None:
    places, ends = np.arange(len(values)), np.array([(each.low, each.high) for each in values]).T
    axes.plot(places, values, "o-", color=color, label=label, ms=4 if len(values) < 40 else 2)
    axes.vlines(places, ends[0], ends[1], color=color, alpha=0.35, lw=5 if len(values) < 40 else 1)


def _bars(
    axes: Axes, series: Mapping[str, Mapping[str, Estimate]], colors: Sequence[str], **text: Any
) -> None:
    names, width = list(next(iter(series.values()))), 0.8 / len(series)
    for place, ((label, values), color) in enumerate(zip(series.items(), colors, strict=True)):
        centers = np.arange(len(names)) - 0.4 + (place + 0.5) * width
        axes.bar(centers, list(values.values()), 0.92 * width, color=color, label=label)
        ends = np.reshape([(each.low, each.high) for each in values.values()], (-1, 2)).T
        axes.vlines(centers, ends[0], ends[1], color=INK, lw=1)
    axes.axhline(0, color=INK, linewidth=0.8)
    axes.set_xticks(range(len(names)), list(map(plain, names)))
    axes.set_ylim(max(axes.get_ylim()[0], -0.25), None)
    finish(axes, legend=len(series) > 1, **text)


def _along_layers(axes: Axes, found: Findings, **text: Any) -> None:
    _name_layers(axes, list(found.layers))
    low, high = axes.get_ylim()
    finish(axes, legend=True, ylim=(np.clip(low, -0.25, -0.03), max(high, 1.03)), **text)


def _name_layers(axes: Axes, names: Sequence[str]) -> None:
    axes.set_xticks(*_ticks(names), rotation=_slant(names))
    axes.set_xlabel("layer")


def _name_cells(axes: Axes, rows: Sequence[str], columns: Sequence[str]) -> None:
    for names, put, slant in (
        (rows, axes.set_yticks, 0),
        (columns, axes.set_xticks, _slant(columns)),
    ):
        places, labels = _ticks(names)
        put(places + 1, labels, rotation=slant, fontsize=8)


def _ticks(names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    step = -(-len(names) // _MOST_LABELS)
    return np.arange(len(names))[::step], list(map(plain, shortened(names)[::step]))


def _slant(names: Any) -> int:
    return 60 if sum(map(len, shortened(list(names)))) > 40 else 0

"""Pictures of where a change goes: maps of layers by positions, and circuits."""

import collections
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import LogFormatter

from rjax.causal.circuits import Circuit, Edge, brief
from rjax.causal.maps import BY_SWAPS, Map
from rjax.numerics.words import shortened
from rjax.report.marks import GRAY, INK, STRONG, finish
from rjax.report.usage import plain
from rjax.sites.names import HEADS, OUTPUT
from rjax.sites.wiring import INPUT

MOST_EDGES = 96
# Okabe and Ito's colours, which the colour-blind can tell apart too.
_COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#8c6d31"
_NEITHER, _MOSTLY = "#8c929b", 0.5
_PORTS = {"q": -0.17, "k": 0.0, "v": 0.17}
_MOST_TICKS, _SWEEPS = 32, 12


def draw_map(
    figure: FigureBase, found: Map, positions: Sequence[str] | None = None, name: str = "map"
) -> None:
    """The cells are a group called `name`, row by row."""
    axes, shares = figure.add_subplot(), np.nan_to_num(found.shares)
    top = max(float(np.abs(shares).max()), 0.05)  # so that noise stays pale
    cells = axes.pcolormesh(shares, cmap="BrBG", vmin=-top, vmax=top, gid=name, ec="white", lw=0.3)
    label = "used" if found.basis == BY_SWAPS else "share"
    bar = figure.colorbar(cells, ax=axes, fraction=0.05, label=label)
    bar.ax.set_ylim(min(shares.min(), 0), top)
    columns = list(positions or found.positions)
    for names, put, slant in (
        (shortened(found.layers), axes.set_yticks, 0),
        (columns, axes.set_xticks, 90 * (sum(map(len, columns)) > 30)),
    ):
        step = -(-len(names) // _MOST_TICKS)
        put(
            np.arange(len(names))[::step] + 0.5,
            list(map(plain, names[::step])),
            rotation=slant,
            fontsize=9,
        )
    axes.set(xlabel="position", ylabel="layer")


def draw_faithfulness(axes: Axes, found: Circuit) -> None:
    for values, color, label in (
        (found.random, GRAY, "random"),
        (found.faithfulness, STRONG, "the largest"),
    ):
        counts = [count for count in values if 0 < count < len(found.edges)] or [len(found.edges)]
        shares = [values[count] for count in counts]
        axes.plot(counts, shares, "o-", c=color, ms=3, label=label)
        axes.vlines(counts, [s.low for s in shares], [s.high for s in shares], color, alpha=0.4)
    axes.plot(len(found.kept), found.faithfulness[len(found.kept)], "D", c=INK, ms=5, label="kept")
    axes.axhline(1, color=INK, lw=0.8, ls=":")
    finish(axes, legend=True, xscale="log", xlabel="edges", ylabel="faithfulness, held out")
    axes.xaxis.set_major_formatter(LogFormatter())
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))


def size_of(edges: Sequence[Edge]) -> tuple[float, float]:
    """Return the width and the height that a circuit's picture needs, in inches."""
    rows = _rows(edges)
    return max(4.8, 0.85 * max(map(len, rows))), max(3.2, 1.2 + 0.36 * len(rows))


def draw_circuit(figure: FigureBase, edges: Sequence[Edge]) -> None:
    """Blocks run upwards. Edge n is a group called "edge-n"."""
    axes, places = figure.add_subplot(), _layout(edges)
    variables, largest = list(edges[0].carries), abs(edges[0].score) or 1
    colors = dict(zip(variables, _COLORS, strict=False))
    for number, edge in reversed(list(enumerate(edges))):
        (x0, y0), (x1, y1) = places[edge.source], places[_reader(edge.target)]
        x1 += _PORTS.get(edge.target[-1], 0) * (HEADS in edge.target)
        bend = 0.45 * (y1 - y0 > 1) * np.exp(-abs(x1 - x0)) * (1 if x0 + x1 > 0 else -1)
        y0, y1, middle = y0 + 0.2, y1 - 0.2, (y0 + y1) / 2
        corners = [(x0, y0), (x0 + bend, middle), (x1 + bend, middle), (x1, y1)]
        curve = Path(corners, [Path.MOVETO, *[Path.CURVE4] * 3])
        style = {
            "lw": 0.5 + 5 * (abs(edge.score) / largest) ** 0.7,
            "ls": (0, (2, 1)) if edge.score < 0 else "-",
        }
        color = colors.get(carried_by(edge) or "", _NEITHER)
        axes.add_patch(
            PathPatch(curve, fill=False, ec=color, alpha=0.8, gid=f"edge-{number}", **style)
        )
    for name, place in places.items():
        box = {"boxstyle": "round,pad=0.25", "fc": "white", "ec": INK, "lw": 0.7}
        axes.text(
            *place, plain(brief(name)).center(5), ha="center", va="center", fontsize=9, bbox=box
        )
    reach = max(1.5, *(abs(x) + 0.5 for x, _ in places.values()))
    axes.set(xlim=(-reach, reach), ylim=(-0.5, max(y for _, y in places.values()) + 0.5))
    axes.set_axis_off()
    keys = [Line2D([], [], c=color, lw=3, label=plain(name)[:40]) for name, color in colors.items()]
    keys += [Line2D([], [], c=_NEITHER, lw=3, label="mixed, or the rest")] * bool(variables)
    keys.append(Line2D([], [], c=_NEITHER, lw=2, ls=(0, (2, 1)), label="against the change"))
    figure.legend(
        handles=keys,
        loc="outside upper center",
        ncols=2 + (len(keys) > 4),
        frameon=False,
        fontsize=9,
    )


def draw_circuit_and_faithfulness(figure: FigureBase, found: Circuit) -> None:
    left, right = figure.subfigures(1, 2, width_ratios=(3, 2))  # pyright: ignore[reportGeneralTypeIssues]
    draw_circuit(left, list(found.kept[:MOST_EDGES]))
    draw_faithfulness(right.add_subplot(), found)


def carried_by(edge: Edge) -> str | None:
    """Return the variable that has most of an edge's score, if one has."""
    name = max(edge.carries, key=edge.carries.__getitem__, default=None)
    return name if name is not None and edge.carries[name] > _MOSTLY else None


def _reader(target: str) -> str:
    return target[:-2] if HEADS in target else target


def _rows(edges: Sequence[Edge]) -> list[list[str]]:
    """Return the parts that these edges join, by their depth."""

    def depth(name: str) -> tuple[float, bool]:
        if name in (INPUT, OUTPUT):
            return -1 if name == INPUT else np.inf, False
        return int(brief(name).removeprefix("MLP ").partition(".")[0]), HEADS not in name

    rows = collections.defaultdict(list)
    for name in dict.fromkeys(n for edge in edges for n in (edge.source, _reader(edge.target))):
        rows[depth(name)].append(name)
    return [rows[key] for key in sorted(rows)]


def _layout(edges: Sequence[Edge]) -> dict[str, tuple[float, float]]:
    """Order each row by where its neighbours are. Rows are offset, so that edges pass between."""
    rows, neighbours = _rows(edges), collections.defaultdict(list)
    for edge in edges:
        neighbours[edge.source].append(_reader(edge.target))
        neighbours[_reader(edge.target)].append(edge.source)
    across, widest = dict.fromkeys(neighbours, 0.0), max(3, *map(len, rows))
    for number, row in list(enumerate(rows))[1:-1] * _SWEEPS:
        row.sort(key=lambda name: float(np.mean([across[other] for other in neighbours[name]])))
        gap = widest / len(row)
        offset = (number * 0.618 % 1 - 0.5) * (gap - 1)
        across |= {
            name: (place - (len(row) - 1) / 2) * gap + offset for place, name in enumerate(row)
        }
    return {name: (across[name], number) for number, row in enumerate(rows) for name in row}

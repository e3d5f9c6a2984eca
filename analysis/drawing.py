"""The marks that the studies' figures share. Arrays have seeds on their first axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: list[Any] = [
    "tableau-colorblind10",
    {
        "font.size": 9,
        "axes.titlesize": 9.5,
        "legend.fontsize": 8,
        "legend.frameon": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "savefig.dpi": 100,
    },
]
CONTROL: dict[str, Any] = {"linestyle": "--", "marker": ""}


def panels(figure: Figure, rows: int, columns: int, height: float = 3, **options: Any) -> Any:
    figure.set_size_inches(min(12, 3.9 * columns), height * rows)
    return figure.subplots(rows, columns, **options)


def band(axes: Axes, x: Any, values: np.ndarray, label: str | None = None, **style: Any) -> None:
    """The mean over seeds as a line, and their range as a shade."""
    style.setdefault("marker", ".")
    (line,) = axes.plot(x, values.mean(0), label=label, **style)
    axes.fill_between(x, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, lw=0)


def bars(axes: Axes, names: Sequence[str], series: Mapping[str, Any]) -> None:
    """A bar for the mean over seeds and a dot for each. A series is (seeds, names)."""
    width = 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        places = np.arange(len(names)) + (number + 0.5) * width - 0.4
        axes.bar(places, np.mean(values, 0), width, label=label)
        axes.plot(places, np.transpose(values), "k.", markersize=2.5)
    axes.set_xticks(range(len(names)), names)


def cloud(axes: Axes, points: np.ndarray, colors: Any, title: str, **style: Any) -> None:
    axes.scatter(*points.T, c=colors, linewidths=0, **{"s": 4} | style)
    axes.set(title=title, aspect="equal")
    axes.set_axis_off()


def matrix(axes: Axes, values: np.ndarray, title: str) -> None:
    """An R, from −1 in blue to 1 in red."""
    rows, columns = values.shape
    axes.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1)
    for (row, column), value in np.ndenumerate(values):
        color = "white" if abs(value) > 0.6 else "black"
        axes.text(column, row, f"{value:z.1f}", ha="center", va="center", color=color, size=8)
    axes.set_xticks(range(columns), map(str, range(1, columns + 1)))
    axes.set_yticks(range(rows), map(str, range(1, rows + 1)))
    axes.set(title=title, xlabel="decoder mode", ylabel="encoder mode")

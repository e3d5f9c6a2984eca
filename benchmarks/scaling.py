"""Time against the number of rows, beside the peers: python -m benchmarks.scaling [FIGURE]"""

import functools
import sys
from collections.abc import Callable

from matplotlib.figure import Figure

import rjax
from benchmarks import peers
from benchmarks.job import PEER_LANDMARKS, RIDGE, K, Network, network
from benchmarks.timing import describe_machine, race

OURS, THEIRS = "#1b6b5f", "#d08a00"
FEW, MANY = (500, 1000, 2000, 4000), (10_000, 100_000, 1_000_000)
SERIES: dict[str, tuple[Callable[[Network], object], tuple[int, ...], str, str]] = {
    "rjax, exact": (lambda job: job.route(method=rjax.Exact()), FEW, OURS, "o-"),
    "deeptime, exact": (lambda job: peers.deeptime_exact(*job, K, RIDGE), FEW[:3], THEIRS, "o-"),
    "rjax, Nyström": (Network.route, MANY, OURS, "s--"),
    "scikit-learn + cca-zoo, Nyström": (
        lambda job: peers.sklearn_nystrom(*job, K, RIDGE, PEER_LANDMARKS),
        MANY[:2],
        THEIRS,
        "s--",
    ),
}


def measure() -> dict[str, list[float]]:
    whole, found = network(max(MANY)), {name: [] for name in SERIES}
    for rows in (*FEW, *MANY):
        jobs = {
            name: functools.partial(fit, whole.first(rows))
            for name, (fit, sizes, *_) in SERIES.items()
            if rows in sizes
        }
        for name, timing in race(f"N={rows:,}", jobs, rounds=1).items():
            found[name].append(timing.median)
    return found


def draw(times: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="rows", ylabel="seconds for one routing")
    for name, (_, sizes, color, style) in SERIES.items():
        axes.loglog(sizes, times[name], style, color=color, label=name)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb")
    axes.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    describe_machine("jax", "deeptime", "scikit-learn", "cca-zoo")
    draw(measure()).savefig(sys.argv[1] if sys.argv[1:] else "scaling.png", dpi=110)


if __name__ == "__main__":
    main()

"""A report on a small network whose routing is known, from data made on the spot."""

from pathlib import Path

import numpy as np

from rjax.report.content import Report
from rjax.workflows.route_arrays import Progress, route_arrays
from rjax.workflows.route_file import require_writable, write_report
from rjax.workflows.settings import Settings

_ROWS, _WIDTH = 1200, 24
# Each trait's words, from low to high, and the noise with which the hidden state holds it.
_TRAITS = [
    (("tiny", "", "huge"), 0.15),
    (("cold", "", "hot"), 0.35),
    (("slow", "", "fast"), 0.6),
    (("dark", "", "bright"), 0.95),
]


def demo_arrays() -> dict[str, np.ndarray]:
    """Things with four traits. H holds all four, ever more noisily, mixed over its units.

    Y reads speed clearly and size faintly, so the strongest decoder mode is the third encoder mode.
    """
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(_ROWS, len(_TRAITS)))
    held = traits + rng.normal(size=traits.shape) * [noise for _, noise in _TRAITS]
    mixing = np.linalg.qr(rng.normal(size=(_WIDTH, len(_TRAITS))))[0].T
    hidden = np.tanh(held @ mixing) + 0.02 * rng.normal(size=(_ROWS, _WIDTH))
    outputs = held[:, [2, 0]] + rng.normal(size=(_ROWS, 2)) * [0.25, 0.8]
    levels = np.digitize(traits, [-1.3, 1.3])
    words = [[trait[0][level] for trait, level in zip(_TRAITS, row, strict=True)] for row in levels]
    names = np.array([" ".join(filter(None, row)) or "plain" for row in words])
    return {"traits": traits, "hidden": hidden, "outputs": outputs, "names": names}


def run_demo(out: Path, *, progress: Progress) -> Report:
    require_writable(out)
    settings = Settings("traits", ("hidden",), "outputs", "names", k=(4, 2), kernel=("linear",) * 3)
    report = route_arrays(demo_arrays(), settings, source="the demo network", progress=progress)
    write_report(report, out, progress)
    return report

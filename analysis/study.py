"""What every study shares: its command, its files, and results by seed."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import typer
from matplotlib import style
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim
from analysis.drawing import STYLE
from train.options import config_command

Results = dict[str, Any]
Progress = Callable[[Any], None]


@dataclasses.dataclass(frozen=True)
class Study:
    """`measure` takes a config, a folder for checkpoints and a function that shows progress.

    `claims` and `draw` see only the results as stored, so both can be redone from the JSON.
    """

    name: str
    description: str | None
    full: Any
    quick: Any
    measure: Callable[[Any, Path, Progress], Results]
    claims: Callable[[Results], list[Claim]]
    draw: Callable[[Figure, Results], None]

    @property
    def app(self) -> typer.Typer:
        out_help = "For the figure, the JSON and checkpoints. Training there is resumed."
        presets = {"full": self.full, "quick": self.quick}
        return config_command(presets, self.run, self.description, out_help=out_help)

    def run(self, config: Any, out: Path, progress: Callable[[str], None]) -> str:
        if len(set(config.seeds)) < len(config.seeds) or min(config.seeds) < 0:
            raise ValueError(f"seeds must be different and not negative: {config.seeds}")
        file, settings = (
            out / f"{self.name}.json",
            json.loads(json.dumps(dataclasses.asdict(config))),
        )
        if file.exists() and json.loads(file.read_bytes()).get("settings") != settings:
            raise ValueError(f"{file} has results for other settings; move it, or change --out")
        out.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", rjax.ConvergenceWarning)
            results = self.measure(config, out / "checkpoints", lambda news: progress(str(news)))
        doubts = [str(warning.message) for warning in caught]
        stored = {"format": 1, "settings": settings, "warnings": doubts}
        text = json.dumps(stored | {"results": _rounded(results)}, separators=(",", ":"))
        file.write_text(text + "\n", encoding="utf-8")

        lines = [f"{c.text}\n    {c.verdict}: {c.ours}" for c in self.present(out)]
        lines += [f"warning: {doubt}" for doubt in dict.fromkeys(doubts)]
        return "\n".join([*lines, f"Wrote {out / self.name}.json and .png"])

    def load(self, folder: Path) -> Results:
        stored = json.loads((folder / f"{self.name}.json").read_bytes())
        return _as_arrays(stored["results"])

    def present(self, folder: Path) -> list[Claim]:
        """Draw the results in this folder, and judge the claims by them."""
        results = self.load(folder)
        with style.context(STYLE):
            figure = Figure(layout="constrained")
            self.draw(figure, results)
            figure.savefig(folder / f"{self.name}.png")
        return self.claims(results)


def stacked(parts: Iterable[Results]) -> Results:
    """Results of one shape, such as those of each seed, joined on a new first axis."""
    first, *rest = parts
    return {
        name: (stacked if isinstance(value, dict) else np.array)([value, *(r[name] for r in rest)])
        for name, value in first.items()
    }


def _rounded(value: Any) -> Any:
    """As JSON, to four digits. What is not finite is null."""
    if isinstance(value, dict):
        return {name: _rounded(part) for name, part in value.items()}
    value = np.asarray(value).tolist()
    if isinstance(value, list):
        return [_rounded(part) for part in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if np.isfinite(value) else None
    return value


def _as_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_arrays(part) for name, part in value.items()}
    array = np.array(value)
    return array.astype(float) if array.dtype == object else array

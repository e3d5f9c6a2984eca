"""Example B.1: two linear systems compute one map from 5 numbers to 3, through 8 units and 4.

The controls are the first system with its hidden state rotated, and one with another map.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, at_most, claim, spread
from analysis.drawing import bars, matrix, panels
from analysis.study import Progress, Results, Study, stacked

_EXACT: dict[str, Any] = {"kernel": rjax.Linear(), "ridge": 0, "k": (5, 3)}
_OTHERS = {"narrow": "4 units", "rotated": "8, rotated", "other": "another map"}
_ROUNDING = 1e-3


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int = 400
    seeds: tuple[int, ...] = tuple(range(10))


def measure(config: Config, *_: Path | Progress) -> Results:
    return stacked(_one_seed(config.rows, np.random.default_rng(seed)) for seed in config.seeds)


def _one_seed(rows: int, rng: np.random.Generator) -> Results:
    def draw(*shape: int) -> np.ndarray:
        """A random matrix that loses no direction to rounding."""
        left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
        return left * rng.uniform(0.5, 2, min(shape)) @ right

    x = rng.normal(size=(rows, 5)) @ draw(5, 5)
    wide = x @ draw(5, 8)
    y = wide @ draw(8, 3)
    systems = {
        "wide": (wide, y),
        "narrow": (np.hstack([y, x @ draw(5, 1)]) @ draw(4, 4), y),
        "rotated": (wide @ np.linalg.qr(draw(8, 8))[0], y),
        "other": (wide, wide @ draw(8, 3)),
    }
    results = {}
    for name, system in systems.items():
        routing = rjax.route(x, *system, **_EXACT)
        against = rjax.compare(x, systems["wide"], system, **_EXACT)
        results[name] = {
            "rank": routing.h.rank,
            "strength_error": np.abs(np.append(routing.sigma[:4], routing.tau) - 1).max(),
            "R": routing.R,
            "cosines": np.cos(routing.principal_angles),
            "d_io": against.distance,
            "factored": against.factored_distance,
        }
    return results


def _moved(results: Results, name: str) -> np.ndarray:
    """The largest change in an entry of |R|, among the rows that every system has."""
    return np.abs(np.abs(results[name]["R"]) - np.abs(results["wide"]["R"]))[:, :4].max((1, 2))


def claims(results: Results) -> list[Claim]:
    wide, narrow = results["wide"], results["narrow"]
    return [
        claim(
            "B.1: the hidden states have the rank of their width",
            "8 and 4",
            f"{spread(wide['rank'], 0)} and {spread(narrow['rank'], 0)}",
            (wide["rank"] == 8) & (narrow["rank"] == 4),
        ),
        claim(
            "B.1: the two systems compute the same",
            "d_IO ≈ 0",
            f"{at_most(narrow['d_io'])}; another map {spread(results['other']['d_io'])}",
            narrow["d_io"] < _ROUNDING,
        ),
        claim(
            "B.1: their routings differ, in more than the basis of tied modes",
            "generically",
            f"entries of R by {spread(_moved(results, 'narrow'))}, but rotating H moves them by "
            f"{spread(_moved(results, 'rotated'))}; uσRτvᵀ by {at_most(narrow['factored'])}",
            narrow["factored"] > _ROUNDING,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    *pictures, distances = panels(figure, 1, 4, width_ratios=[1, 1, 1, 2.4])
    titles = {"wide": "8 units"} | _OTHERS
    for axes, name in zip(pictures, titles, strict=False):
        matrix(axes, results[name]["R"][0], f"R, {titles[name]}")
    series = {
        "largest change in |R|": [_moved(results, name) for name in _OTHERS],
        "distance between uσRτvᵀ": [results[name]["factored"] for name in _OTHERS],
    }
    bars(distances, list(_OTHERS.values()), {n: np.transpose(v) for n, v in series.items()})
    distances.set_title("Against the system of 8 units")
    distances.legend()


STUDY = Study("linear_systems", __doc__, Config(), Config(seeds=(0, 1, 2)), measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

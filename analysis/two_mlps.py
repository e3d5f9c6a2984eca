"""Example B.2: does a wide MLP have a slower spectrum, and a more diagonal R, than a narrow one?

The control is the same networks before training.

The report does not say how x is drawn. It is standard normal here, and eight units then fit
clearly worse than 32.
"""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, claim, spread
from analysis.drawing import CONTROL, band, bars, matrix, panels
from analysis.study import Progress, Results, Study, stacked
from train import two_mlps
from train.two_mlps import NETWORKS

_ROWS, _SPECTRUM, _SQUARE = 400, 20, 5
_STAGES = {"trained": None, "untrained": 0}

Config = two_mlps.Config


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    runs = two_mlps.run(config, folder / "two-mlps", progress=progress)

    def one_seed(seed: int, step: int | None) -> Results:
        x, truth = two_mlps.sample(jax.random.key(seed), 2 * _ROWS)
        results, fitted, held_out = {}, slice(_ROWS), slice(_ROWS, None)
        for name, run in runs.items():
            model = run.at(step, seed=seed)
            h, y = rjax.models.capture(model, x, layers=["hidden.0"])["hidden.0"], model(x)
            # Columns of zeros change no distance, and let one program serve both widths.
            h = np.pad(h, ((0, 0), (0, max(config.wide, config.narrow) - h.shape[1])))
            routing = rjax.route(x[fitted], h[fitted], y[fitted], k=(_SPECTRUM, _SQUARE))
            tested = rjax.evaluate(routing, x[held_out], h[held_out], y[held_out])
            results[name] = {"sigma": routing.sigma, "R": routing.R[:_SQUARE]}
            results[name] |= {
                "held_out": tested.encoder,
                "unexplained": np.var(y - truth) / truth.var(),
            }
        return results

    return {
        stage: stacked(one_seed(seed, step) for seed in config.seeds)
        for stage, step in _STAGES.items()
    }


def _diagonal(found: Results) -> np.ndarray:
    mass = found["R"] ** 2
    return np.trace(mass, axis1=1, axis2=2) / mass.sum((1, 2))


def _tail(found: Results) -> np.ndarray:
    return found["sigma"][:, -1] / found["sigma"][:, 0]


def claims(results: Results) -> list[Claim]:
    (wide, narrow), untrained = (results[stage].values() for stage in _STAGES)
    raw_wide, raw_narrow = untrained
    return [
        claim(
            "B.2: the wide and the narrow MLP fit about equally well",
            "similar loss",
            f"they miss {spread(wide['unexplained'], 3)} and {spread(narrow['unexplained'], 3)} of "
            "the variance",
            narrow["unexplained"] < 2 * wide["unexplained"],
        ),
        claim(
            "B.2: the wide one's σ decays more slowly",
            "slower",
            f"σ₂₀/σ₁ is {spread(_tail(wide))} against {spread(_tail(narrow))}; untrained "
            f"{spread(_tail(raw_wide))} against {spread(_tail(raw_narrow))}",
            _tail(wide) > _tail(narrow),
        ),
        claim(
            "B.2: the wide one's R is more nearly diagonal",
            "more diagonal",
            f"diagonal share {spread(_diagonal(wide))} against {spread(_diagonal(narrow))}; "
            f"untrained {spread(_diagonal(raw_wide))} against {spread(_diagonal(raw_narrow))}",
            _diagonal(wide) > _diagonal(narrow),
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    spectra, shares, *pictures = panels(figure, 1, 4, width_ratios=[1.4, 1.2, 1, 1])
    modes = np.arange(1, _SPECTRUM + 1)
    for color, name, axes in zip(("C0", "C1"), NETWORKS, pictures, strict=True):
        trained, untrained = (results[stage][name] for stage in _STAGES)
        band(spectra, modes, trained["sigma"], name, color=color)
        band(spectra, modes, untrained["sigma"], f"{name}, untrained", color=color, **CONTROL)
        matrix(axes, trained["R"][0], f"R, {name}, first seed")
    spectra.set(title="Encoder spectra", xlabel="mode", ylabel="σ", xticks=[1, 5, 10, 15, 20])
    spectra.legend()
    by_network = {n: np.transpose([_diagonal(results[s][n]) for s in _STAGES]) for n in NETWORKS}
    bars(shares, list(_STAGES), by_network)
    shares.axhline(1 / _SQUARE, color="k", linestyle=":")
    shares.set_title("Share of R² on the diagonal; chance dotted")


FULL = Config(seeds=tuple(range(10)))
STUDY = Study("two_mlps", __doc__, FULL, two_mlps.QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

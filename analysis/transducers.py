"""Example B.3: a machine that increments a binary number in one pass, and one that takes two.

Kernels are linear, on the one-hot state, head and tape. Each seed draws how often each input
occurs. The control is the first machine again, in another basis and at an uneven pace.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, at_most, claim, spread
from analysis.drawing import CONTROL, band, panels
from analysis.study import Progress, Results, Study, stacked
from analysis.systems import transducers

_MACHINES = {"carry": "A, one pass", "two_pass": "B, two passes"}


@dataclasses.dataclass(frozen=True)
class Config:
    bits: int = 6
    draws: int = 4096
    seeds: tuple[int, ...] = tuple(range(10))


def measure(config: Config, *_: Path | Progress) -> Results:
    x, y, *machines = transducers(config.bits)

    def one_seed(seed: int) -> Results:
        rng = np.random.default_rng(seed)
        counts = rng.multinomial(config.draws, np.full(len(x), 1 / len(x)))
        options: dict[str, Any] = {"kernel": rjax.Linear(), "ridge": 0, "weights": counts}

        def spectra(h: np.ndarray) -> Results:
            routing = rjax.route(x, h, y, k=config.bits, **options)
            mass = np.asarray(routing.R) ** 2
            return {
                "encoder": np.sum(routing.sigma**2),
                "decoder": np.sum(routing.tau**2),
                "diagonal": mass.trace() / mass.sum(),
                "tied": np.bincount(routing.encoder.blocks).max(),
            }

        carry, two_pass = machines
        turn = np.linalg.qr(rng.normal(size=2 * carry[0].shape[1:]))[0]
        waits = rng.integers(len(carry), size=config.bits)
        copy = [carry[step] @ turn for step in sorted([*range(len(carry)), *waits])]
        other, same = (
            rjax.calculus.compare_algorithms(x, (carry, y), (steps, y), **options)
            for steps in (two_pass, copy)
        )
        by_step = {
            name: stacked(map(spectra, hs)) for name, hs in zip(_MACHINES, machines, strict=True)
        }
        distances = {"distance": other.relative_distance, "to_copy": same.relative_distance}
        return by_step | distances | {"costs": other.costs}

    return stacked(map(one_seed, config.seeds))


def claims(results: Results) -> list[Claim]:
    carry, two_pass = (results[name] for name in _MACHINES)
    bits = carry["encoder"].shape[1] - 1
    diagonal = carry["diagonal"][:, 1:].mean(1)
    read, written = two_pass["encoder"], two_pass["decoder"]
    return [
        claim(
            "B.3: the one-pass machine's R is nearly diagonal",
            "nearly diagonal",
            f"diagonal share {spread(diagonal)}, chance {1 / bits:.2f}; "
            f"{spread(carry['tied'][:, 1:].mean(1), 1)} of {bits} modes are tied",
            diagonal > 0.8,
        ),
        claim(
            "B.3: in the other's first pass, the output side is weak",
            "small τ",
            f"Στ² rises from {spread(written[:, 0])} to {spread(written[:, bits])}, of {bits}",
            written[:, : bits + 1].max(1) < bits / 2,
        ),
        claim(
            "B.3: in its second pass, the input side weakens",
            "it reverses",
            f"Σσ² falls from {spread(read[:, bits])} to {spread(read[:, -1])}",
            read[:, -1] < read[:, bits] - 1,
        ),
        claim(
            "B.3: routing tells the two algorithms apart",
            "it does",
            f"relative distance {spread(results['distance'])}; to a disguised copy "
            f"{at_most(results['to_copy'])}",
            results["distance"] > 10 * results["to_copy"],
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    *spectra, costs = panels(figure, 1, 3)
    for axes, (name, title) in zip(spectra, _MACHINES.items(), strict=True):
        steps = range(results[name]["encoder"].shape[1])
        band(axes, steps, results[name]["encoder"], "Σσ², of the input")
        band(axes, steps, results[name]["decoder"], "Στ², of the output", **CONTROL)
        axes.set(title=title, xlabel="step", ylim=0)
    spectra[0].legend(loc="lower left")
    figure.colorbar(costs.imshow(results["costs"].mean(0), origin="lower", vmin=0), shrink=0.7)
    costs.set(title="Distance between steps", xlabel="step of B", ylabel="step of A")


STUDY = Study("transducers", __doc__, Config(), Config(seeds=(0, 1, 2)), measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

"""What does a transformer represent when blocks of a, b and a + b mod p may start anywhere?

It is trained on RRMod and on SRRMod from an unknown phase. The control is trained on RRMod from
the start of a block, and then shown the same unsynchronised sequences.

The control is trained for a third of the steps.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from analysis import networks
from analysis.claims import Claim, question, spread
from analysis.drawing import CONTROL, band, panels
from analysis.networks import NetworkConfig
from analysis.study import Progress, Results, Study, stacked
from rjax.models import Run
from rjax.processes import Process
from train import ehmm, hmm

TARGETS = {"vector": "predictive vector", "phase": "phase", "sum": "sum of the last two"}
NAMES = {"rrmod": "RRMod", "srrmod": "SRRMod"}


@dataclasses.dataclass(frozen=True)
class Config(NetworkConfig):
    p: int = 5
    amplitude: float = 4.0
    depth: int = 4
    heads: int = 4
    width: int = 48
    steps: int = 4500
    sequences: int = 1024


QUICK = Config(**networks.QUICK_FIELDS, p=3)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    p = config.p
    hard, adrift = config.train(
        hmm, folder / "rrmod-adrift", progress, "rrmod", {"p": p, "synchronized": False}
    )
    # The known phase makes this far easier to learn.
    _, aligned = config.train(
        hmm,
        folder / "rrmod-aligned",
        progress,
        "rrmod",
        {"p": p},
        steps=max(100, config.steps // 3),
    )
    soft_form = {"p": p, "frequencies": [1], "amplitudes": config.amplitude}
    soft, soft_run = config.train(
        ehmm, folder / "srrmod-adrift", progress, "srrmod", soft_form, phases=3
    )
    # These columns of each vector give the chance that 0, 1 or 2 tokens of a block have passed.
    clocks = np.eye(3).repeat([1, p, p], 0), np.eye(soft.dimension)[:, [0, -3, -2]]
    cases = {
        "rrmod": (hard, adrift, clocks[0]),
        "synchronized": (hard, aligned, clocks[0]),
        "srrmod": (soft, soft_run, clocks[1]),
    }
    progress("Probing")
    return {
        name: stacked(_one_seed(config, *case, seed) for seed in config.seeds)
        for name, case in cases.items()
    }


def _one_seed(config: Config, process: Process, run: Run, clock: np.ndarray, seed: int) -> Results:
    tokens = config.sample(process, seed)
    targets = {
        "vector": networks.vectors(process, tokens),
        "phase": jax.vmap(process.predictive_vectors)(tokens) @ clock,
        "sum": _running_sums(tokens, config.p),
    }
    decoy = networks.decoy_vectors(tokens, config.p, process.dimension, seed)
    found = networks.probe(run, seed, process, tokens, decoy, *targets.values())
    probes = dict(zip(targets, found, strict=True))
    return probes | {"excess_loss": networks.excess_loss(run.at(seed=seed), process, tokens)}


def _running_sums(tokens: Array, p: int) -> np.ndarray:
    """One-hot, at every phase alike. What comes before the first token counts as 0."""
    padded = np.pad(tokens, ((0, 0), (2, 0)))
    return np.eye(p, dtype=np.float32)[(padded[:, 1:] + padded[:, :-1]) % p]


def claims(results: Results) -> list[Claim]:
    rows = []
    for name, title in NAMES.items():
        found = results[name]
        phase = networks.at_best_layer(found["phase"])
        rows.append(
            question(
                f"{title}, unsynchronised: is the posterior over the phase held, beyond the last "
                "tokens and the output?",
                f"R² {spread(phase['r2'])}; beyond {spread(phase['beyond'])}, untrained "
                f"{spread(phase['untrained_beyond'])}, decoy {spread(phase['decoy_beyond'])}; loss "
                f"{spread(found['excess_loss'], 3)} above the optimum",
                phase["beyond"] > np.maximum(phase["untrained_beyond"], phase["decoy_beyond"]),
            )
        )
    adrift, aligned = (
        {target: networks.at_best_layer(results[name][target])["r2"] for target in TARGETS}
        for name in ("rrmod", "synchronized")
    )
    untrained = networks.best_layer(results["rrmod"]["sum"]["untrained"])
    return [
        *rows,
        question(
            "RRMod, unsynchronised: is the whole belief held, at R² above 0.9?",
            f"R² {spread(adrift['vector'])}; trained synchronised {spread(aligned['vector'])}",
            adrift["vector"] > 0.9,
        ),
        question(
            "RRMod, unsynchronised: is the sum of the last two tokens held, pooled over phases?",
            f"R² {spread(adrift['sum'])}; trained synchronised {spread(aligned['sum'])}, "
            f"untrained {spread(untrained)}",
            adrift["sum"] > np.maximum(0.9, untrained),
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    grid = panels(figure, 2, 3)
    for row, (name, title) in zip(grid, NAMES.items(), strict=True):
        for axes, (target, words) in zip(row, TARGETS.items(), strict=True):
            networks.draw_probes(axes, results[name][target], f"{title}: {words}")
    for axes, target in zip(grid[0], TARGETS, strict=True):
        control = results["synchronized"][target]["r2"]
        band(axes, range(control.shape[1]), control, "trained synchronised", color="k", **CONTROL)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)


STUDY = Study("unsynchronized", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

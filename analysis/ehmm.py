"""Transformers trained on energy-based HMMs. Do they hold its vector, and prefer it to an HMM's?

Each seed draws a random EHMM of its own. SRRMod is both kinds at once: as an EHMM its vector lies
on one polygon for each of its frequencies, and as an HMM on the simplex, which is all polygons.
RRMod, which has no such short description, is its control.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis import networks
from analysis.claims import Claim, question, spread
from analysis.drawing import band, bars, panels
from analysis.networks import NetworkConfig
from analysis.study import Progress, Results, Study, stacked
from rjax.models import Run
from train import ehmm, hmm


@dataclasses.dataclass(frozen=True)
class Config(NetworkConfig):
    dimension: int = 7
    p: int = 23
    frequencies: tuple[int, ...] = (3, 8)
    amplitude: float = 2.0


QUICK = Config(**networks.QUICK_FIELDS, dimension=3, p=7, frequencies=(2,))


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    soft = {"p": config.p, "frequencies": config.frequencies, "amplitudes": config.amplitude}
    one_block = {"length": 3, "batch": 2 * config.batch, "depth": 1}
    blocks = {
        "srrmod": config.train(ehmm, folder / "srrmod", progress, "srrmod", soft, **one_block),
        "rrmod": config.train(
            hmm, folder / "rrmod", progress, "rrmod", {"p": config.p}, **one_block
        ),
    }
    results: Results = {"frequencies": config.frequencies, "p": config.p}
    for name, (process, run) in blocks.items():
        results[name] = stacked(_polygons(config, process, run, seed) for seed in config.seeds)
    results["random"] = stacked(_random(config, folder, progress, seed) for seed in config.seeds)
    return results


def _random(config: Config, folder: Path, progress: Progress, seed: int) -> Results:
    drawn = {"dimension": config.dimension, "seed": seed}
    process, run = config.train(
        ehmm, folder / f"random-ehmm-{seed}", progress, "random_ehmm", drawn, seeds=(seed,)
    )
    tokens = config.sample(process, seed)
    decoy = networks.decoy_vectors(tokens, process.symbols, config.dimension, seed)
    (probes,) = networks.probe(run, seed, process, tokens, decoy, networks.vectors(process, tokens))
    return probes | {"excess_loss": networks.excess_loss(run.model, process, tokens)}


def _polygons(config: Config, process: rjax.processes.Process, run: Run, seed: int) -> Results:
    task, results = rjax.ModularAddition(config.p), {}
    for name, step in (("trained", None), ("untrained", 0)):
        model = run.at(step, seed=seed)
        (last,) = task.capture(model, model.hidden_layers[-1:]).values()
        found = rjax.stats.polygon_probe(last)
        results[name] = {"polygons": found.polygons, "simplex": found.simplex}
    results["swaps"] = _swaps(task, run.at(seed=seed))
    return results | {"excess_loss": networks.excess_loss(run.at(seed=seed), process, task.pairs)}


def _swaps(task: rjax.ModularAddition, model: Any) -> Results:
    """How much each polygon is used; and how often the most used ones alone carry the sum over."""
    layer, pairs = model.hidden_layers[-1], np.arange(len(task.pairs))
    found = task.frequency_effects(model, layer, key=jax.random.key(1))
    used = np.array(list(found.used.values()))
    h, rest = (
        networks.hidden(model, task.pairs)[layer][:, -1:],
        networks.rest_of(model, task.pairs, layer, slice(task.pairs.shape[1], None), -1),
    )

    def accuracy(count: int) -> float:
        angles = 2 * np.pi * np.outer(range(task.p), 1 + np.argsort(-used)[:count]) / task.p
        corners = np.hstack([np.cos(angles), np.sin(angles)])
        variables = {"polygons": corners[task.sums]}
        swapped = rjax.causal.interchange(
            variables, lambda polygons: (polygons @ corners.T).argmax(1), h, rest, groups=pairs
        )
        return swapped.accuracy["polygons"]  # pyright: ignore[reportOptionalSubscript]

    return {
        "used": used,
        "is_used": [word == "used" for word in found.verdict.values()],
        "accuracy": [accuracy(count) for count in range(1, len(used) + 1)],
    }


def _needed(swaps: Results) -> np.ndarray:
    """The fewest polygons whose swap is nearly as accurate as that of the whole simplex."""
    return 1 + np.argmax(swaps["accuracy"] >= 0.95 * swaps["accuracy"][:, -1:], 1)


def claims(results: Results) -> list[Claim]:
    random, soft, hard = (results[name] for name in ("random", "srrmod", "rrmod"))
    best = networks.at_best_layer(random)
    own = np.isin(1 + np.arange(results["p"] // 2), results["frequencies"])
    polygons = soft["trained"]["polygons"]
    held, others = polygons[:, own].mean(1), polygons[:, ~own].mean(1)
    return [
        question(
            "Random EHMM: is its vector read better than a decoy's, and than by the last tokens?",
            f"R² {spread(best['r2'])}; decoy {spread(best['decoy'])}, last three tokens "
            f"{spread(random['ngram'])}, untrained {spread(best['untrained'])}; loss "
            f"{spread(random['excess_loss'], 4)} above the optimum",
            best["r2"] > np.maximum(best["decoy"], random["ngram"]),
        ),
        question(
            "Random EHMM: is it still so with the last tokens and the output regressed out?",
            f"share of the rest {spread(best['beyond'])}; decoy {spread(best['decoy_beyond'])}, "
            f"untrained {spread(best['untrained_beyond'])}",
            best["beyond"] > np.maximum(best["decoy_beyond"], best["untrained_beyond"]),
        ),
        question(
            "SRRMod: is the EHMM's vector (polygons) held better than the HMM's (simplex)?",
            f"its polygons {spread(held)}, the others {spread(others)}; simplex "
            f"{spread(soft['trained']['simplex'])}, or "
            f"{spread(hard['trained']['simplex'])} when trained on RRMod; losses "
            f"{spread(soft['excess_loss'], 3)} and {spread(hard['excess_loss'], 3)} above "
            "the optimum",
            (held > 0.9)
            & (soft["trained"]["simplex"] < np.minimum(0.5, hard["trained"]["simplex"])),
        ),
        *(
            question(
                f"{name}: does the network use a few polygons, and not the whole simplex?",
                f"{spread(own['is_used'].sum(1), 1)} of "
                f"{own['used'].shape[1]} are used; a linear swap needs "
                f"{spread(_needed(own), 1)} to come near the simplex's accuracy, "
                f"{spread(own['accuracy'][:, -1])}; two give {spread(own['accuracy'][:, 1])}",
                2 * _needed(own) < own["used"].shape[1],
            )
            for name, own in (("SRRMod", soft["swaps"]), ("RRMod", hard["swaps"]))
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    (probes, beyond), (polygons, swaps) = panels(figure, 2, 2)
    networks.draw_probes(probes, results["random"], "Random EHMM: probes for its vector")
    figure.legend(*probes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    networks.draw_beyond(beyond, results["random"], "Beyond the last tokens and the output")
    series = {
        "on SRRMod": results["srrmod"]["trained"]["polygons"],
        "on RRMod": results["rrmod"]["trained"]["polygons"],
        "untrained": results["srrmod"]["untrained"]["polygons"],
    }
    bars(polygons, [str(omega + 1) for omega in range(results["p"] // 2)], series)
    own = " and ".join(map(str, results["frequencies"]))
    polygons.set(title=f"Polygons; SRRMod has {own}", xlabel="frequency", ylabel="held-out R²")
    polygons.set_ylim(top=1.2)
    polygons.legend(loc="upper center", ncols=3, columnspacing=0.8, handlelength=1)
    for name in ("SRRMod", "RRMod"):
        accuracy = results[name.lower()]["swaps"]["accuracy"]
        band(swaps, 1 + np.arange(accuracy.shape[1]), accuracy, f"on {name}")
    swaps.set(title="Swapping the most used polygons", xlabel="polygons")
    swaps.set(ylabel="accuracy of the swap", ylim=(0, 1.03))
    swaps.legend()


STUDY = Study("ehmm", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

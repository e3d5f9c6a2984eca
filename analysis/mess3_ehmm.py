"""Is there an EHMM for Mess3, and does a transformer trained on Mess3 hold its vector?

The EHMMs come from the exact Hankel matrix of next-token logits. The networks are those of
analysis.beliefs, and share its checkpoints.

Each direction of a target is scaled to variance 1.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from scipy.special import rel_entr

import rjax
from analysis import networks
from analysis.claims import Claim, question, spread
from analysis.drawing import CONTROL, band, panels
from analysis.networks import NetworkConfig
from analysis.study import Progress, Results, Study, stacked
from train import hmm


@dataclasses.dataclass(frozen=True)
class Config(NetworkConfig):
    """Most singular values come in equal pairs, and `dimensions` should not split one."""

    hankel_length: int = 5
    dimensions: tuple[int, ...] = (3, 4, 7, 9, 16)
    probed_dimension: int = 7


QUICK = Config(**networks.QUICK_FIELDS, hankel_length=3, dimensions=(3, 4), probed_dimension=4)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    process, run = config.train(hmm, folder / "mess3", progress, "mess3")
    progress("Learning EHMMs")
    hankel = rjax.processes.Hankel.from_process(process, config.hankel_length)
    learned = hankel.learn_ehmm(config.probed_dimension).local_distribution()

    def one_seed(seed: int) -> Results:
        progress(f"Probing seed {seed}")
        tokens = config.sample(process, seed)
        decoy = networks.decoy_vectors(tokens, 3, config.probed_dimension, seed)
        bent = _random_quartics(networks.vectors(process, tokens), decoy.shape[-1] - 1, seed)
        targets = map(_sphered, (decoy, networks.vectors(learned, tokens), bent))
        probes, of_belief = networks.probe(run, seed, process, tokens, *targets)
        probes["bent_beyond"] = of_belief["beyond"]
        return probes | {"excess_loss": networks.excess_loss(run.at(seed=seed), process, tokens)}

    return {
        "dimensions": config.dimensions,
        "probed_dimension": config.probed_dimension,
        "singular_values": hankel.singular_values(logits=True)[: 2 * max(config.dimensions)],
        "probes": stacked(map(one_seed, config.seeds)),
    } | _errors(config, process, hankel)


def _errors(
    config: Config, process: rjax.processes.Process, hankel: rjax.processes.Hankel
) -> Results:
    """KL per token, exactly, of each EHMM and of the best Markov chain of each order."""
    with jax.enable_x64():
        truth, *tables = (
            np.asarray(each.word_probabilities(config.length))
            for each in (
                process,
                *(hankel.learn_ehmm(d).local_distribution() for d in config.dimensions),
            )
        )
    losses = np.asarray(process.optimal_loss(config.length).value)
    return {
        "kl": [rel_entr(truth, table).sum() / config.length for table in tables],
        "markov_kl": [np.maximum(losses[order] - losses, 0).mean() for order in range(1, 4)],
    }


def _random_quartics(beliefs: Array, count: int, seed: int) -> np.ndarray:
    """A second decoy. The EHMM's vector is a curved function of the belief, and so are these."""
    mixes = np.random.default_rng(seed).normal(size=(4, beliefs.shape[-1], count))
    return np.prod(np.einsum("std,fdc->fstc", beliefs, mixes), 0)


def _sphered(vectors: Array | np.ndarray) -> np.ndarray:
    """So that each direction counts alike, whatever basis the vectors came in."""
    rows = np.reshape(vectors, (-1, vectors.shape[-1])).astype(float)
    left, sizes, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    return left[:, sizes > 1e-4 * sizes[0]].reshape(*vectors.shape[:-1], -1).astype(np.float32)


def claims(results: Results) -> list[Claim]:
    probes, values = results["probes"], results["singular_values"]
    best = networks.at_best_layer(probes)
    bent = networks.best_layer(probes["bent_beyond"]["both"])
    pairs = zip(results["dimensions"], results["kl"], strict=True)
    return [
        question(
            "Mess3: is there an exact EHMM of small dimension?",
            f"singular value {len(values)} is still {values[-1] / values[0]:.0e} of the first",
            values[-1] < 1e-12 * values[0],
        ),
        question(
            "Mess3: is there one that predicts as well as the trained network?",
            "KL per token "
            + ", ".join(f"{kl:.1e} at d = {d}" for d, kl in pairs)
            + f"; the network {spread(probes['excess_loss'], 4)}",
            results["kl"].min() < probes["excess_loss"],
        ),
        question(
            f"Mess3: does the network hold the vector for d = {results['probed_dimension']}, "
            "beyond the belief, the logits and the last tokens?",
            f"R² {spread(best['r2'])}; share of the rest {spread(best['beyond'])}, decoy "
            f"{spread(best['decoy_beyond'])}, untrained {spread(best['untrained_beyond'])}, random "
            f"polynomials of the belief {spread(bent)}",
            best["beyond"] > np.max([best["decoy_beyond"], best["untrained_beyond"], bent], 0),
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    errors, probes, beyond = panels(figure, 1, 3)
    errors.loglog(results["dimensions"], results["kl"], "o-", label="EHMM")
    errors.loglog([3, 9, 27], results["markov_kl"], "s--", label="Markov chain, by its states")
    errors.axhline(results["probes"]["excess_loss"].mean(), color="k", ls=":", label="the network")
    errors.set(title="Error against dimension", xlabel="dimension", ylabel="KL, nats per token")
    errors.set_xticks(ticks := [*results["dimensions"], 27], map(str, ticks))
    errors.minorticks_off()
    errors.legend()
    networks.draw_probes(probes, results["probes"], "Probes for the EHMM's vector")
    figure.legend(*probes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    networks.draw_beyond(beyond, results["probes"], "Beyond the belief, logits and last tokens")
    bent = results["probes"]["bent_beyond"]["both"]
    band(beyond, range(bent.shape[1]), bent, "polynomials of the belief", color="k", **CONTROL)
    beyond.legend()


STUDY = Study("mess3_ehmm", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

"""Belief geometry: transformers on Mess3 and on RRXOR, probed and routed layer by layer."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis import networks
from analysis.claims import Claim, claim, question, spread
from analysis.drawing import CONTROL, band, cloud, panels
from analysis.networks import NetworkConfig
from analysis.study import Progress, Results, Study, stacked
from rjax.models import Run
from rjax.processes import Process
from train import hmm

NAMES = {"mess3": "Mess3", "rrxor": "RRXOR"}
# Mess3's next-token distribution is a linear image of its belief, and so leaves nothing.
CONTROLS = {"mess3": "ngram", "rrxor": "both"}
_POINTS = 1500


@dataclasses.dataclass(frozen=True)
class Config(NetworkConfig):
    processes: tuple[str, ...] = tuple(NAMES)
    past: int = 4
    future: int = 4


QUICK = Config(**networks.QUICK_FIELDS, processes=("mess3",), past=2, future=2)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    if unknown := set(config.processes) - NAMES.keys():
        raise ValueError(f"processes must be among {', '.join(NAMES)}, not {', '.join(unknown)}")
    results = {}
    for name in config.processes:
        process, run = config.train(hmm, folder / name, progress, name)
        progress(f"Probing and routing {NAMES[name]}")
        results[name] = stacked(_one_seed(config, process, run, seed) for seed in config.seeds)
        results[name] |= {"picture": _picture(config, process, run), "states": process.dimension}
    return results


def _one_seed(config: Config, process: Process, run: Run, seed: int) -> Results:
    tokens, key = config.sample(process, seed), jax.random.key(seed)
    decoy = rjax.processes.random_hmm(key, process.dimension, process.symbols)
    targets = (networks.vectors(each, tokens) for each in (decoy, process))
    windows = {"past": config.past, "future": config.future, "length": config.length}

    def route(step: int | None) -> Results:
        model = run.at(step, seed=seed)
        by_layer = (
            rjax.route_model(
                model, process, layer, k=(16, 8), sequences=4 * config.sequences, key=key, **windows
            )
            for layer in model.hidden_layers
        )
        return stacked(
            {
                "held_out": v.decoder,
                "modes": v.significant()[1].sum(),
                "coverage": v.routing.coverage,
            }
            for v in by_layer
        )

    return {
        "excess_loss": networks.excess_loss(run.at(seed=seed), process, tokens),
        "probes": networks.probe(run, seed, process, tokens, *targets)[0],
        "trained": route(None),
        "untrained": route(0),
    }


def _picture(config: Config, process: Process, run: Run) -> Results:
    """The first seed's last layer, probed, in the beliefs' two principal directions."""
    tokens = config.sample(process, config.seeds[0])
    beliefs = networks.vectors(process, tokens)
    found = {"true": beliefs}
    for name, step in (("trained", None), ("untrained", 0)):
        *_, last = networks.hidden(run.at(step), tokens).values()
        found[name] = rjax.stats.linear_probe(last, beliefs, tokens).predictions
    rows = {name: np.reshape(values, (-1, process.dimension)) for name, values in found.items()}
    plane = rjax.stats.pca(rows["true"], k=2)
    return {name: np.round(plane.scores(values[:_POINTS]), 3) for name, values in rows.items()}


def claims(results: Results) -> list[Claim]:
    rows = []
    for name, found in results.items():
        best, title = networks.at_best_layer(found["probes"], CONTROLS[name]), NAMES[name]
        modes, control = (found[net]["modes"][:, -1] for net in ("trained", "untrained"))
        strength, base = (_strength(found[net])[:, -1] for net in ("trained", "untrained"))
        rows += [
            claim(
                f"{title}: the belief can be read linearly, better than the controls allow",
                "often decodable",
                f"R² {spread(best['r2'], 3)}; untrained {spread(best['untrained'])}, last three "
                f"tokens {spread(found['probes']['ngram'])}; loss "
                f"{spread(found['excess_loss'], 4)} above the optimum",
                (best["r2"] > np.maximum(best["untrained"], found["probes"]["ngram"]))
                & (best["beyond"] > np.maximum(best["untrained_beyond"], best["decoy_beyond"])),
            ),
            question(
                f"{title}: does routing to the future tell the trained network from the untrained?",
                f"Σ held-out² {spread(strength)}, untrained {spread(base)}; significant modes "
                f"{spread(modes, 1)}, untrained {spread(control, 1)}, of {found['states'] - 1}",
                strength > 1.1 * base,
            ),
        ]
    return rows


def _strength(routed: Results) -> np.ndarray:
    return np.nansum(np.maximum(routed["held_out"], 0) ** 2, -1)


def draw(figure: Figure, results: Results) -> None:
    grid = panels(figure, 2 * len(results), 3, height=2.5)
    for row, (name, found) in enumerate(results.items()):
        probes, beyond, routing = grid[2 * row]
        networks.draw_probes(probes, found["probes"], f"{NAMES[name]}: probes for the belief")
        left = "the last tokens" + " and the output" * (CONTROLS[name] == "both")
        networks.draw_beyond(beyond, found["probes"], f"Beyond {left}", CONTROLS[name])
        layers = networks.layer_axis(routing, found["trained"]["modes"].shape[1])
        band(routing, layers, _strength(found["trained"]))
        band(routing, layers, _strength(found["untrained"]), **CONTROL)
        routing.set(title="Routing to the future", ylabel="Σ held-out correlation²", ylim=0)
        truth = found["picture"]["true"]
        titles = "True beliefs", "Probed, trained", "Probed, untrained"
        angles = np.arctan2(*truth.T)
        for axes, points, title in zip(
            grid[2 * row + 1], found["picture"].values(), titles, strict=True
        ):
            cloud(axes, points, angles, title, cmap="hsv")
    grid[0, 0].legend(loc=(0.3, 0.1))


STUDY = Study("beliefs", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

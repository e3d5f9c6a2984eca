"""Belief geometry: transformers on Mess3 and on RRXOR, probed, routed and swapped by layer.

One swap moves the linear subspace of a probe for the belief, and is scored against Bayes' rule.
The other assumes no subspace. At the input, swapping the belief at every position amounts to
swapping the tokens. RRXOR has only a few hundred prefixes of this length, and probes are scored on
unseen ones. A decoy is the belief of another process.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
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
SWAPS = {"position": "at one position", "prefix": "at every position so far"}
_LAGS, _DOUBT = (0, 1, 2), 1e-3
_POINTS, _NEAR, _SIZES = 1500, 0.002, ("depth", "heads", "width")


@dataclasses.dataclass(frozen=True)
class Config(NetworkConfig):
    """Two layers stay far from RRXOR's optimum, so it has a deeper and narrower network."""

    rrxor_depth: int = 4
    rrxor_heads: int = 4
    rrxor_width: int = 32
    processes: tuple[str, ...] = tuple(NAMES)
    past: int = 4
    future: int = 4


QUICK = Config(**networks.QUICK_FIELDS, processes=("mess3",), past=2, future=2)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    if unknown := set(config.processes) - NAMES.keys():
        raise ValueError(f"processes must be among {', '.join(NAMES)}, not {', '.join(unknown)}")
    results = {}
    for name in config.processes:
        sizes = {n: getattr(config, f"{name}_{n}", getattr(config, n)) for n in _SIZES}
        process, run = config.train(hmm, folder / name, progress, name, **sizes)
        progress(f"Probing and routing {NAMES[name]}")
        results[name] = stacked(_one_seed(config, process, run, seed) for seed in config.seeds)
        results[name] |= {"picture": _picture(config, process, run), "states": process.dimension}
    return results


def _one_seed(config: Config, process: Process, run: Run, seed: int) -> Results:
    tokens, key = config.sample(process, seed), jax.random.key(seed)
    decoy = rjax.processes.random_hmm(key, process.dimension, process.symbols)
    targets = [networks.vectors(each, tokens) for each in (decoy, process)]
    options: dict[str, Any] = {"past": config.past, "future": config.future, "key": key}
    options |= {
        "length": config.length,
        "k": (16, 8),
        "sequences": 2 * config.sequences,
        "permutations": 199,
    }

    def route(step: int | None) -> Results:
        model = run.at(step, seed=seed)
        by_layer = (
            rjax.route_model(model, process, layer, **options) for layer in model.hidden_layers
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
        "joined": networks.probe(run, seed, process, tokens, *targets, read=_joined)[0],
        "swaps": {kind: _swaps(process, run, seed, tokens, kind) for kind in SWAPS},
        "trained": route(None),
        "untrained": route(0),
    }


def _swaps(process: Any, run: Run, seed: int, tokens: Any, kind: str) -> Results:
    """By lag: take the belief from another sequence, and score the predictions by Bayes' rule."""
    tokens, beliefs = np.asarray(tokens), np.asarray(jax.vmap(process.beliefs)(tokens))
    now, matrices = tokens.shape[1] - max(_LAGS), np.asarray(process.transitions)
    places = slice(now if kind == "position" else 1, now + 1)

    def scored(lag: int) -> Results:
        def bayes(belief: np.ndarray, rows: np.ndarray) -> np.ndarray:
            # The tokens that follow may be impossible under a swapped belief, so it keeps a doubt.
            state = belief[:, -1] + _DOUBT * (lag > 0)
            for later in tokens[rows, now : now + lag].T:
                state = np.einsum("ni,nij->nj", state, matrices[later])
            chances = np.einsum("ni,sij->ns", state, matrices)
            return chances / chances.sum(1, keepdims=True)

        def network(step: int | None) -> tuple[dict, dict]:
            model = run.at(step, seed=seed)
            hs = {name: h[:, places] for name, h in networks.hidden(model, tokens).items()}
            return hs, {
                name: networks.rest_of(model, tokens, name, places, now + lag) for name in hs
            }

        options: dict[str, Any] = {"metric": "logits", "groups": np.arange(len(tokens))}
        variables, (hs, rests) = {"belief": beliefs[:, places]}, network(None)
        found = rjax.causal.interchange(
            variables, bayes, hs, rests, untrained=network(0), **options
        )
        # The swap is of one linear subspace. This is not, and leaves out only the input.
        uses = [rjax.causal.effects(variables, hs[n], rests[n], **options) for n in list(hs)[1:]]
        return {
            "used": max(each.used["belief"] for each in uses),
            "layer": max(each.layer for each in uses),
            "score": found.score["belief"],
            "holds": found.verdict == "algorithm",
            "untrained": found.untrained["belief"],  # pyright: ignore[reportOptionalSubscript]
            "by_layer": [trial.score["belief"] for trial in found.trials.values()],
        }

    return stacked(map(scored, _LAGS))


def _joined(model: Any, tokens: Array) -> dict[str, Array]:
    """The stream after each block, side by side: a later layer may drop what an earlier held."""
    _, *layers = networks.hidden(model, tokens).values()
    return {"joined": jnp.concatenate(layers[1::2], -1)}


def _picture(config: Config, process: Process, run: Run) -> Results:
    """The first seed's layers, joined and probed, in the beliefs' two principal directions."""
    tokens = config.sample(process, config.seeds[0])
    beliefs = networks.vectors(process, tokens)
    found = {"true": beliefs}
    for name, step in (("trained", None), ("untrained", 0)):
        (joined,) = _joined(run.at(step), tokens).values()
        found[name] = rjax.stats.linear_probe(joined, beliefs, tokens).predictions
    rows = {name: np.reshape(values, (-1, process.dimension)) for name, values in found.items()}
    plane = rjax.stats.pca(rows["true"], k=2)
    distinct = np.unique(rows["trained"].round(4), axis=0, return_index=True)[1]
    shown = np.random.default_rng(0).permutation(distinct)[:_POINTS]
    return {name: np.round(plane.scores(values[shown]), 3) for name, values in rows.items()}


def claims(results: Results) -> list[Claim]:
    rows = []
    for name, found in results.items():
        joined, title = found["joined"], NAMES[name]
        best = networks.at_best_layer(joined, CONTROLS[name])
        alone = networks.best_layer(found["probes"]["r2"])
        modes, control = (found[net]["modes"][:, -1] for net in ("trained", "untrained"))
        strength, base = (_strength(found[net])[:, -1] for net in ("trained", "untrained"))
        rows += [
            question(
                f"{title}: is the network within {_NEAR} nats of the optimal loss?",
                f"{spread(found['excess_loss'], 4)} above it",
                found["excess_loss"] < _NEAR,
            ),
            claim(
                f"{title}: the belief can be read linearly, better than the controls allow",
                "often decodable",
                f"R² {spread(best['r2'], 3)} from all blocks, {spread(alone, 3)} from the best "
                f"layer; untrained {spread(best['untrained'])}, last three tokens "
                f"{spread(joined['ngram'])}; beyond the controls {spread(best['beyond'])}, "
                f"untrained {spread(best['untrained_beyond'])}, decoy "
                f"{spread(best['decoy_beyond'])}",
                (best["r2"] > np.maximum(best["untrained"], joined["ngram"]))
                & (best["beyond"] > np.maximum(best["untrained_beyond"], best["decoy_beyond"])),
            ),
            question(
                f"{title}: is a tenth more routed to the future than in the untrained network?",
                f"Σ held-out² {spread(strength)}, untrained {spread(base)}; significant modes "
                f"{spread(modes, 1)}, untrained {spread(control, 1)}, of {found['states'] - 1}; "
                f"coverage of the first {spread(found['trained']['coverage'][:, -1, 0])}",
                strength > 1.1 * base,
            ),
        ]
        for kind, own in found["swaps"].items():
            now, *later = (spread(scores) for scores in own["score"].T)
            rows.append(
                question(
                    f"{title}: does a linear swap of the belief {SWAPS[kind]} move the later "
                    "predictions as Bayes' rule says?",
                    f"score in the best layer {now} at once, then {' and '.join(later)}; untrained "
                    f"at most {own['untrained'].max():z.2f}",
                    own["holds"][:, 1:].all(1),
                )
            )
        carried = found["swaps"]["position"]
        used, whole = (", then ".join(map(spread, carried[n].T)) for n in ("used", "layer"))
        rows.append(
            question(
                f"{title}: in any form, does the belief at one position have half of the effect on "
                "the next position's prediction that it has on its own?",
                f"in the best layer after the input it is used at {used}; a whole layer at {whole}",
                carried["used"][:, 1] > carried["used"][:, 0] / 2,
            )
        )
    return rows


def _strength(routed: Results) -> np.ndarray:
    return np.nansum(np.maximum(routed["held_out"], 0) ** 2, -1)


def draw(figure: Figure, results: Results) -> None:
    grid = panels(figure, 2 * len(results), 4, height=2.5)
    for row, (name, found) in enumerate(results.items()):
        probes, beyond, routing, _ = grid[2 * row]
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
        for axes, (kind, own) in zip(
            grid[2 * row : 2 * row + 2, 3], found["swaps"].items(), strict=True
        ):
            networks.layer_axis(axes, len(layers))
            for lag in _LAGS:
                band(axes, layers, own["by_layer"][:, lag], f"{lag} tokens on", color=f"C{lag + 3}")
            axes.set(
                title=f"Swapped {SWAPS[kind]}", ylabel="score by Bayes' rule", ylim=(-0.2, 1.03)
            )
        grid[0, 3].legend()
        for axes, points, title in zip(
            grid[2 * row + 1, :3], found["picture"].values(), titles, strict=True
        ):
            cloud(axes, points, angles, title, cmap="hsv")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)


STUDY = Study("beliefs", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

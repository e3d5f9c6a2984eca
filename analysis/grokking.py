"""Grokking a + b mod 113 with one layer and one head: cosines, polygons, and routing over time."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.circuits import HIDDEN, circuit, crossing, halfway
from analysis.claims import Claim, claim, question, spread
from analysis.drawing import CONTROL, band, bars, cloud, panels
from analysis.study import Progress, Results, Study, stacked
from rjax.models import Run
from train import modular_addition

LAYERS = {
    "blocks.0.resid_pre": "input",
    "blocks.0.resid_mid": "attention",
    HIDDEN: "MLP units",
    "blocks.0.resid_post": "after MLP",
}
_STREAM = ["blocks.0.resid_mid", "blocks.0.resid_post"]
_POINTS, _HELD = 700, 0.5

Config = modular_addition.Config
FULL = Config(steps=4000, seeds=(0, 1, 2), checkpoint_every=100)
QUICK = Config(
    p=11,
    train_share=0.85,
    width=32,
    mlp_width=32,
    learning_rate=1e-2,
    steps=1200,
    checkpoint_every=300,
)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    run = modular_addition.run(config, folder / "grokking", progress=progress)
    task = config.task()
    return {
        "p": config.p,
        "steps": run.steps,
        "checkpoints": run.checkpoints,
        "history": {name: run.history[name] for name in ("train_accuracy", "test_accuracy")},
        "picture": _picture(task, run.model),
    } | stacked(_one_seed(task, run, seed, progress) for seed in config.seeds)


def _one_seed(task: rjax.ModularAddition, run: Run, seed: int, progress: Progress) -> Results:
    trained = run.at(seed=seed)
    fit = rjax.stats.cosine_fit(task.capture(trained, ["logits"])["logits"])
    is_key = np.isin(1 + np.arange(task.p // 2), fit.key_frequencies())

    def probe(model: Any, layers: list[str]) -> Results:
        tables = task.capture(model, layers)
        found = (rjax.stats.polygon_probe(tables[name]) for name in layers)
        return stacked({"polygons": each.polygons, "simplex": each.simplex} for each in found)

    def at(step: int) -> Results:
        progress(f"Probing and routing seed {seed} at step {step}")
        model = run.at(step, seed=seed)
        stream = probe(model, _STREAM)
        stream["polygons"] = stream["polygons"][:, is_key].mean(1)
        return stream | circuit(task, model, seed)

    return {
        "shares": fit.shares,
        "is_key": is_key,
        "trained": probe(trained, list(LAYERS)),
        "untrained": probe(run.at(0, seed=seed), list(LAYERS)),
        "over_time": stacked(map(at, run.checkpoints)),
    }


def _picture(task: rjax.ModularAddition, model: Any) -> Results:
    """The first seed's principal components after the MLP, and its strongest polygon."""
    table = task.capture(model, [_STREAM[-1], "logits"])
    shown = np.random.default_rng(0).permutation(len(task.sums))[:_POINTS]
    last, strongest = table[_STREAM[-1]], rjax.stats.cosine_fit(table["logits"]).shares.argmax()
    scores = rjax.stats.pca(last, k=4).scores(last[shown])
    return {
        "components": np.round(scores / scores.std(), 2),
        "polygon": np.round(rjax.stats.polygon_probe(last).predictions[shown, strongest], 2),
        "frequency": strongest + 1,
        "sums": task.sums[shown],
    }


def _on_keys(results: Results, network: str) -> np.ndarray:
    """(seeds, layers): the mean R² of the key frequencies' polygons."""
    return np.mean(results[network]["polygons"], 2, where=results["is_key"][:, None])


def _extra(results: Results) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Other frequencies that the MLP's units hold; how many are ω ± ω′ of key ones; by chance."""
    p, is_key = int(results["p"]), results["is_key"]
    held = (results["trained"]["polygons"][:, list(LAYERS).index(HIDDEN)] > _HELD) & ~is_key
    mixed = np.zeros_like(is_key)
    for row, keys in zip(mixed, is_key, strict=True):
        omega = 1 + np.flatnonzero(keys)
        both = np.append(omega[:, None] + omega, omega[:, None] - omega) % p
        row[:] = np.isin(1 + np.arange(p // 2), np.minimum(both, p - both)) & ~keys
    chance = held.sum(1) * mixed.sum(1) / np.maximum((~is_key).sum(1), 1)
    return held.sum(1), (held & mixed).sum(1), chance


def claims(results: Results) -> list[Claim]:
    history, is_key, time = results["history"], results["is_key"], results["over_time"]
    steps, checkpoints, count = results["steps"], results["checkpoints"], is_key.sum(1)
    explained = np.sum(results["shares"], 1, where=is_key)
    polygons, simplex = _on_keys(results, "trained")[:, -1], results["trained"]["simplex"][:, -1]
    predicted = 2 * count / (results["p"] - 1)
    extra, mixed, chance = _extra(results)
    memorized = np.nan_to_num(crossing(steps, history["train_accuracy"], 1)).max()
    accuracy = halfway(steps, history["test_accuracy"], memorized)
    routed, cosines = (halfway(checkpoints, time[n], memorized) for n in ("routed", "cosines"))
    return [
        claim(
            "One layer and one head grok modular addition",
            "they do",
            f"test accuracy {spread(history['test_accuracy'][:, -1], 4)}; above 0.99 from step "
            f"{spread(crossing(steps, history['test_accuracy'], 0.99), 0)}",
            history["test_accuracy"][:, -1] > 0.999,
        ),
        claim(
            "The logits are a sum of a few cosines",
            "5 frequencies",
            f"{spread(count, 1)} frequencies explain {spread(explained)} of their variance",
            explained > 0.9,
        ),
        claim(
            "After the MLP, a + b lies on those frequencies' polygons",
            "R² ≈ 0.99",
            f"{spread(polygons, 3)}; untrained {spread(_on_keys(results, 'untrained')[:, -1], 3)}",
            polygons >= 0.95,
        ),
        claim(
            "It does not lie on the simplex",
            "R² ≈ 0.09",
            f"{spread(simplex, 3)}, where the key polygons alone give {spread(predicted, 3)}",
            simplex < 2 * predicted,
        ),
        claim(
            "The network holds more Fourier components than its logits use",
            "it does",
            f"{spread(extra, 1)} more at R² above {_HELD} in the MLP's units; {spread(mixed, 1)} "
            f"are sums or differences of key ones, and by chance {spread(chance, 1)} would be",
            extra > 0,
        ),
        question(
            "Does routing see the circuit form?",
            f"share within a frequency {spread(time['routed'][:, -1])}; untrained "
            f"{spread(time['routed'][:, 0])}, shuffled {spread(time['shuffled'][:, -1], 3)}",
            time["routed"][:, -1] > 2 * time["routed"][:, 0],
        ),
        question(
            "Does it see it earlier than test accuracy does?",
            f"half its rise by step {spread(routed, 0)}; test accuracy {spread(accuracy, 0)}, the "
            f"logits' cosines {spread(cosines, 0)}",
            routed < accuracy,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    (routing, probes, layers), (spectrum, *_), clouds = grid = panels(figure, 3, 3, height=2.8)
    time, checkpoints = results["over_time"], results["checkpoints"]
    lines = {
        "test accuracy": (results["steps"], results["history"]["test_accuracy"]),
        "routed within a frequency": (checkpoints, time["routed"]),
        "cosines' share of the logits": (checkpoints, time["cosines"]),
    }
    for label, line in lines.items():
        band(routing, *line, label, marker="")
    band(routing, checkpoints, time["shuffled"], "routed, rows shuffled", **CONTROL)
    routing.set(title="The circuit forms", xlabel="step")
    for name, style in (("polygons", {"marker": ""}), ("simplex", CONTROL)):
        for place, layer in enumerate(_STREAM):
            label = f"{name}, {LAYERS[layer]}"
            band(probes, checkpoints, time[name][..., place], label, color=f"C{1 - place}", **style)
    probes.set(title="Probes over training", xlabel="step", ylabel="held-out R²")
    series = {"polygons": _on_keys(results, "trained"), "simplex": results["trained"]["simplex"]}
    bars(layers, list(LAYERS.values()), series | {"untrained": _on_keys(results, "untrained")})
    layers.set(title="Probes by layer", ylabel="held-out R²")
    for axes in grid[0]:
        axes.legend()

    frequencies = 1 + np.arange(results["p"] // 2)
    spectrum.bar(frequencies, results["shares"][0])
    spectrum.set(title="First seed: the logits' cosines", ylabel="share of the variance")
    for axes, place in zip(grid[1, 1:], (2, 3), strict=True):
        colors = np.where(results["is_key"][0], "C0", "C1")
        axes.bar(frequencies, results["trained"]["polygons"][0, place], color=colors)
        name = list(LAYERS.values())[place]
        axes.set(title=f"Polygons, {name}; key ones blue", ylabel="held-out R²")
    for axes in grid[1]:
        axes.set_xlabel("frequency")

    picture = results["picture"]
    views = {
        "Principal components 1 and 2": picture["components"][:, :2],
        "Principal components 3 and 4": picture["components"][:, 2:],
        f"The probed polygon of ω = {picture['frequency']}": picture["polygon"],
    }
    phases = picture["sums"] * picture["frequency"] % results["p"]
    for axes, (title, points) in zip(clouds, views.items(), strict=True):
        cloud(axes, points, phases, title, cmap="hsv", s=8)


STUDY = Study("grokking", __doc__, FULL, QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

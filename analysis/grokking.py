"""Grokking a + b mod 113 with one layer and one head: polygons, routing and swaps over time.

Each seed trains until its test loss is below 2e-6, or its steps run out. The routing is from the
pair, through the units of the MLP, to the logits.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import rjax
from analysis.circuits import HIDDEN, circuit, crossing, halfway, spectrum
from analysis.claims import Claim, claim, question, spread
from analysis.drawing import bars, cloud, panels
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
_POINTS, _HELD, _SWAPPED_PAIRS = 700, 0.5, 1000

Config = modular_addition.Config
FULL = Config(steps=10_000, until_loss=2e-6, seeds=(0, 1, 2), checkpoint_every=200)
QUICK = modular_addition.QUICK


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    # Seeds grok thousands of steps apart, so each is a run of its own.
    runs = [
        modular_addition.run(
            dataclasses.replace(config, seeds=(seed,)),
            folder / f"grokking-{seed}",
            progress=progress,
        )
        for seed in config.seeds
    ]
    task = config.task()
    return {
        "p": config.p,
        "picture": _picture(task, runs[0].model),
        "over_time": {str(run.seeds[0]): _over_time(task, run, progress) for run in runs},
    } | stacked(_at_the_end(task, run) for run in runs)


def _probe(task: rjax.ModularAddition, model: Any, layers: list[str]) -> Results:
    tables = task.capture(model, layers)
    found = (rjax.stats.polygon_probe(tables[name]) for name in layers)
    return stacked({"polygons": each.polygons, "simplex": each.simplex} for each in found)


def _at_the_end(task: rjax.ModularAddition, run: Run) -> Results:
    trained, untrained = (_probe(task, run.at(step), list(LAYERS)) for step in (None, 0))
    found = {"trained": trained, "untrained": untrained, "swaps": _swaps(task, run.model, None)}
    return found | spectrum(task, run.model)


def _swaps(task: rjax.ModularAddition, model: Any, frequencies: Any) -> Results:
    """Each frequency's use in the MLP's units, with the other frequencies held fixed."""
    share = min(0.5, _SWAPPED_PAIRS / len(task.pairs))
    found = task.frequency_effects(model, HIDDEN, frequencies=frequencies, held_out=share)
    words = np.array(list(found.verdict.values()))
    return {
        "used": list(found.used.values()),
        "is_used": words == "used",
        "is_unused": words == "not used",
        "unexplained": found.unexplained,
    }


def _over_time(task: rjax.ModularAddition, run: Run, progress: Progress) -> Results:
    is_key, (seed,) = spectrum(task, run.model)["is_key"], run.seeds

    def at(step: int) -> Results:
        progress(f"Probing and routing seed {seed} at step {step}")
        stream = _probe(task, model := run.at(step), _STREAM)
        stream["polygons"] = stream["polygons"][:, is_key].sum(1) / max(1, is_key.sum())
        swaps = _swaps(task, model, 1 + np.flatnonzero(is_key))
        return stream | circuit(task, model, is_key, seed) | swaps

    log = {name: run.history[name][0] for name in ("train_accuracy", "test_accuracy")}
    times = {"steps": run.steps, "checkpoints": run.checkpoints}
    return log | times | stacked(map(at, run.checkpoints))


def _milestones(run: Results) -> Results:
    """One seed's first and last values, and the step by which each measure made half its rise."""
    steps, accuracy = run["steps"], run["test_accuracy"]
    memorized = np.nan_to_num(crossing(steps, run["train_accuracy"], 1))
    return {
        "accuracy": accuracy[-1],
        "perfect": crossing(steps, accuracy, 1),
        "routed": run["routed"][[0, -1]],
        "shuffled": run["shuffled"][-1],
        "logits_alone": run["logits_alone"][-1],
        "onsets": np.sort([crossing(run["checkpoints"], own, 1) for own in run["is_used"].T * 1.0])[
            [0, -1]
        ],
        "halfway": {"accuracy": halfway(steps, accuracy, memorized)}
        | {"used": halfway(run["checkpoints"], run["used"].sum(1), memorized)}
        | {
            n: halfway(run["checkpoints"], run[n], memorized)
            for n in ("routed", "logits_alone", "cosines")
        },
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
    runs, is_key = stacked(map(_milestones, results["over_time"].values())), results["is_key"]
    count, half = is_key.sum(1), runs["halfway"]
    explained = np.sum(results["shares"], 1, where=is_key)
    polygons, simplex = _on_keys(results, "trained")[:, -1], results["trained"]["simplex"][:, -1]
    units = _on_keys(results, "trained")[:, list(LAYERS).index(HIDDEN)]
    predicted = 2 * count / (results["p"] - 1)
    extra, mixed, chance = _extra(results)
    used, is_used = results["swaps"]["used"], results["swaps"]["is_used"]
    return [
        claim(
            "One layer and one head grok modular addition",
            "they do",
            f"test accuracy {spread(runs['accuracy'], 3)}, from step {spread(runs['perfect'], 0)}",
            runs["accuracy"] == 1,
        ),
        claim(
            "The logits are a sum of a few cosines",
            "5 frequencies",
            f"{spread(count, 1)} frequencies explain {spread(explained)} of their variance",
            explained > 0.9,
        ),
        claim(
            "After the MLP, a + b lies on those frequencies' polygons, at R² ≥ 0.95",
            "R² ≈ 0.99",
            f"{spread(polygons, 3)}; in the MLP's units {spread(units, 3)}; untrained "
            f"{spread(_on_keys(results, 'untrained')[:, -1], 3)}",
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
            "Are the frequencies that it uses just the key ones?",
            f"{spread(is_used.sum(1), 1)} are used, {spread((is_used & is_key).sum(1), 1)} of them "
            f"key ones; changing those has {spread(np.sum(used, 1, where=is_key))} of the whole "
            f"effect, and the others {spread(np.sum(used, 1, where=~is_key), 3)}; "
            f"{spread(results['swaps']['is_unused'].sum(1), 1)} are surely not used, and "
            f"{spread(results['swaps']['unexplained'])} is unexplained",
            (is_used == is_key).all(1),
        ),
        question(
            "Are they all in use before test accuracy has made half its rise?",
            f"the first from step {spread(runs['onsets'][:, 0], 0)}, and the last from "
            f"{spread(runs['onsets'][:, 1], 0)}, with a lead of "
            f"{spread(half['accuracy'] - runs['onsets'][:, 1], 0)} steps",
            runs["onsets"][:, 1] < half["accuracy"],
        ),
        question(
            "Does their use make half its rise before test accuracy does?",
            f"its lead is {spread(half['accuracy'] - half['used'], 0)} steps, and "
            f"{spread(half['cosines'] - half['used'], 0)} over the key cosines of the logits",
            half["used"] < half["accuracy"],
        ),
        question(
            "Does routing see the circuit form?",
            f"share within a frequency {spread(runs['routed'][:, 1])}; untrained "
            f"{spread(runs['routed'][:, 0])}, shuffled {spread(runs['shuffled'], 3)}",
            runs["routed"][:, 1] > 2 * runs["routed"][:, 0],
        ),
        question(
            "Does it see it earlier than test accuracy does?",
            f"its lead, at half its rise, is {spread(half['accuracy'] - half['routed'], 0)} steps",
            half["routed"] < half["accuracy"],
        ),
        question(
            "Does it see it earlier than the logits alone show it?",
            f"its lead is {spread(half['logits_alone'] - half['routed'], 0)} steps over routing "
            f"through the logits, which ends at {spread(runs['logits_alone'])}, and "
            f"{spread(half['cosines'] - half['routed'], 0)} over their key cosines",
            half["routed"] < np.minimum(half["logits_alone"], half["cosines"]),
        ),
    ]


def _draw_run(axes: Axes, seed: str, run: Results) -> None:
    checkpoints = run["checkpoints"]
    axes.plot(run["steps"], run["test_accuracy"], "k", label="test accuracy")
    axes.plot(checkpoints, run["used"].sum(1), "C5", label="key frequencies used")
    axes.plot(checkpoints, run["routed"], label="routed within a frequency")
    axes.plot(checkpoints, run["logits_alone"], "C0--", label="routed through the logits alone")
    axes.plot(checkpoints, run["cosines"], label="key cosines' share of the logits")
    axes.plot(checkpoints, run["polygons"][:, -1], "C2", label="key polygons' R², after MLP")
    axes.plot(checkpoints, run["simplex"][:, -1], "C2--", label="simplex R², after MLP")
    axes.plot(checkpoints, run["shuffled"], "C0:", label="routed, rows shuffled")
    axes.set(title=f"Seed {seed}", xlabel="step")


def draw(figure: Figure, results: Results) -> None:
    runs, (layers, logits, units), clouds = panels(figure, 3, 3, height=2.9)
    for axes, (seed, run) in zip(runs, results["over_time"].items(), strict=False):
        _draw_run(axes, seed, run)
    figure.legend(*runs[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    series = {"polygons": _on_keys(results, "trained"), "simplex": results["trained"]["simplex"]}
    bars(layers, list(LAYERS.values()), series | {"untrained": _on_keys(results, "untrained")})
    layers.set(title="Probes by layer", ylabel="held-out R²")
    layers.legend()

    frequencies = 1 + np.arange(results["p"] // 2)
    logits.bar(frequencies, results["swaps"]["used"][0])
    logits.set(title="First seed: used, in its MLP units", xlabel="frequency")
    held = results["trained"]["polygons"][0, list(LAYERS).index(HIDDEN)]
    units.bar(frequencies, held, color=np.where(results["is_key"][0], "C0", "C1"))
    units.set(title="Present there, as R²; key ones blue", xlabel="frequency")

    picture = results["picture"]
    views = {
        "Principal components 1 and 2": picture["components"][:, :2],
        "Principal components 3 and 4": picture["components"][:, 2:],
        "The strongest polygon, probed": picture["polygon"],
    }
    angles = 2 * np.pi * np.outer(1 + np.arange(results["p"] // 2), picture["sums"]) / results["p"]
    for axes, (title, points) in zip(clouds, views.items(), strict=True):
        best = np.linalg.norm(np.exp(1j * angles) @ points, axis=1).argmax()
        colors = angles[best] % (2 * np.pi)
        cloud(axes, points, colors, f"{title}, by {best + 1}(a + b)", cmap="hsv", s=8)


STUDY = Study("grokking", __doc__, FULL, QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

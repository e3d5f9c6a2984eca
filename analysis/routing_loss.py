"""Does a routing term in the loss make the Fourier circuit form sooner?

The same seeds are trained without a term, and with each term of train.routed_addition.

Each term has weight 1, and sees only the training pairs. "Never" is not within the run's steps.
"""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.circuits import circuit, crossing, spectrum
from analysis.claims import Claim, question
from analysis.drawing import CONTROL, band, panels
from analysis.study import Progress, Results, Study, stacked
from rjax.models import Run
from train import modular_addition, routed_addition

TERMS = {
    "none": "no term",
    "decoder": "rewarding τ",
    "paths": "penalising σRτ from a or b alone",
    "shuffled": "rewarding τ of shuffled sums",
}
_FORMED, _RIGHT = 0.6, 0.99


@dataclasses.dataclass(frozen=True)
class Config(modular_addition.Config):
    terms: tuple[str, ...] = ("decoder", "paths", "shuffled")
    weight: float = routed_addition.SMALL.weight
    modes: int = routed_addition.SMALL.modes


FULL = dataclasses.replace(
    Config(**dataclasses.asdict(modular_addition.SMALL)),
    steps=3000,
    seeds=(0, 1, 2),
    log_every=25,
    checkpoint_every=100,
)
QUICK = Config(**dataclasses.asdict(modular_addition.QUICK), terms=("decoder",), modes=2)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    if unknown := set(config.terms) - set(allowed := list(TERMS)[1:]):
        raise ValueError(f"terms must be among {', '.join(allowed)}, not {', '.join(unknown)}")
    fields = dataclasses.asdict(config)
    shared = {f.name: fields[f.name] for f in dataclasses.fields(modular_addition.Config)}
    routed = routed_addition.Config(**shared, weight=config.weight, modes=config.modes)
    recipes = {"none": modular_addition.Config(**shared)} | {
        term: dataclasses.replace(routed, term=term) for term in config.terms
    }
    results, task = {}, config.task()
    for term, recipe in recipes.items():
        run = modular_addition.run(recipe, folder / f"routing-loss-{term}", progress=progress)
        results[term] = stacked(_one_seed(task, run, seed) for seed in config.seeds)
        results[term] |= {"accuracy": run.history["test_accuracy"], "steps": run.steps}
        results[term]["checkpoints"] = run.checkpoints
    return results


def _one_seed(task: rjax.ModularAddition, run: Run, seed: int) -> Results:
    is_key = spectrum(task, run.at(seed=seed))["is_key"]
    models = (run.at(step, seed=seed) for step in run.checkpoints)
    return stacked(circuit(task, model, is_key, seed) for model in models) | {"keys": is_key.sum()}


def claims(results: Results) -> list[Claim]:
    def first(found: Results, times: str, measure: str, level: float) -> np.ndarray:
        highest = np.maximum.accumulate(found[measure], 1)
        steps = [crossing(found[times], curve, level) for curve in highest]
        return np.nan_to_num(steps, nan=np.inf)

    def told(steps: np.ndarray) -> str:
        return " / ".join("never" if np.isinf(step) else f"{step:,.0f}" for step in steps)

    goals = {
        f"is {_FORMED} routed within a frequency": ("checkpoints", "routed", _FORMED),
        f"does test accuracy reach {_RIGHT}": ("steps", "accuracy", _RIGHT),
    }
    rows = []
    for term, (words, goal) in itertools.product(list(results)[1:], goals.items()):
        steps, plain = (first(results[name], *goal) for name in (term, "none"))
        ours = f"by seed, at step {told(steps)}; with no term {told(plain)}"
        rows.append(question(f"On {TERMS[term]}, {words} sooner?", ours, steps < plain))
    return rows


def draw(figure: Figure, results: Results) -> None:
    accuracy, cosines, routed = panels(figure, 1, 3, sharey=True)
    for term, found in results.items():
        style = CONTROL if term == "shuffled" else {"marker": ""}
        band(accuracy, found["steps"], found["accuracy"], TERMS[term], **style)
        band(cosines, found["checkpoints"], found["cosines"], **style)
        band(routed, found["checkpoints"], found["routed"], **style)
    accuracy.set(title="Test accuracy", xlabel="step")
    cosines.set(title="The key cosines' share of the logits", xlabel="step")
    routed.set(title="Share routed within a frequency", xlabel="step")
    figure.legend(loc="outside lower center", ncols=len(results))


STUDY = Study("routing_loss", __doc__, FULL, QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

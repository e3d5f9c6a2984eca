"""Does a routing term in the loss make the Fourier circuit form sooner?

The same seeds are trained without a term, and with each term of train.routed_addition.
"""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from analysis.circuits import circuit, crossing
from analysis.claims import Claim, question, spread
from analysis.drawing import CONTROL, band, panels
from analysis.study import Progress, Results, Study, stacked
from train import modular_addition, routed_addition

TERMS = {
    "none": "no term",
    "decoder": "rewarding τ",
    "paths": "penalising σRτ from a or b alone",
    "shuffled": "rewarding τ of shuffled sums",
}


@dataclasses.dataclass(frozen=True)
class Config(modular_addition.Config):
    terms: tuple[str, ...] = ("decoder", "paths", "shuffled")
    weight: float = routed_addition.SMALL.weight
    modes: int = routed_addition.SMALL.modes


FULL = dataclasses.replace(
    Config(**dataclasses.asdict(modular_addition.SMALL)),
    steps=2000,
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
    recipes = {"none": modular_addition.Config(**shared)} | {
        term: routed_addition.Config(**shared, term=term, weight=config.weight, modes=config.modes)
        for term in config.terms
    }
    results, task = {}, config.task()
    for term, recipe in recipes.items():
        run = modular_addition.run(recipe, folder / f"routing-loss-{term}", progress=progress)
        results[term] = stacked(
            stacked(circuit(task, run.at(step, seed=seed), seed) for step in run.checkpoints)
            for seed in config.seeds
        )
        results[term] |= {"accuracy": run.history["test_accuracy"], "steps": run.steps}
        results[term]["checkpoints"] = run.checkpoints
    return results


def claims(results: Results) -> list[Claim]:
    def times(found: Results) -> tuple[np.ndarray, np.ndarray]:
        formed = [crossing(found["checkpoints"], curve, 0.8) for curve in found["cosines"]]
        right = [crossing(found["steps"], curve, 0.99) for curve in found["accuracy"]]
        return np.array(formed), np.array(right)

    def told(steps: np.ndarray) -> str:
        never = np.isnan(steps)
        missed = f"never in {never.sum()} of {len(steps)}"
        return (
            missed if never.all() else spread(steps[~never], 0) + f" ({missed})" * int(never.any())
        )

    base = times(results["none"])
    rows = []
    for term in list(results)[1:]:
        found = times(results[term])
        sooner = np.nan_to_num(found, nan=np.inf) < np.nan_to_num(base, nan=np.inf)
        rows.append(
            question(
                f"Does the circuit form sooner on {TERMS[term]}?",
                f"cosines explain 0.8 of the logits from step {told(found[0])}, against "
                f"{told(base[0])}; test accuracy 0.99 from {told(found[1])}, against "
                f"{told(base[1])}",
                sooner.all(0),
            )
        )
    return rows


def draw(figure: Figure, results: Results) -> None:
    accuracy, cosines, routed = panels(figure, 1, 3, sharey=True)
    for term, found in results.items():
        style = CONTROL if term == "shuffled" else {"marker": ""}
        band(accuracy, found["steps"], found["accuracy"], TERMS[term], **style)
        band(cosines, found["checkpoints"], found["cosines"], **style)
        band(routed, found["checkpoints"], found["routed"], **style)
    accuracy.set(title="Test accuracy", xlabel="step")
    cosines.set(title="The cosines' share of the logits", xlabel="step")
    routed.set(title="Share routed within a frequency", xlabel="step")
    figure.legend(loc="outside lower center", ncols=len(results))


STUDY = Study("routing_loss", __doc__, FULL, QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

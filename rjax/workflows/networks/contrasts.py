"""Which layers and heads carry the change from each input to its counterfactual."""

from collections.abc import Callable, Iterator

import numpy as np

from rjax.causal.distances import Metric, probabilities
from rjax.causal.estimates import BLOCKS, Sums
from rjax.causal.experiment import Experiment
from rjax.causal.networks import require_finite
from rjax.causal.traces import Contrast
from rjax.workflows.networks.traced_model import Data, ModelRun, TracedModel

CHECKED = 5  # of the layers, and of the heads


def require_aligned(data: Data, against: Data) -> None:
    if against.first.shape != data.first.shape:
        raise ValueError(f"against has shape {against.first.shape}, and inputs {data.first.shape}")
    if (
        data.mask is not None
        and (unlike := (data.mask != against.mask).reshape(len(data), -1).any(1)).any()
    ):
        raise ValueError(
            f"against must line up with the inputs token for token, but {unlike.sum():,} sequences "
            f"differ in length, first number {unlike.argmax()}"
        )


def contrasts(
    model: TracedModel,
    against: Data,
    experiment: Experiment,
    metric: Metric,
    level: float,
    progress: Callable[[str], None],
    checked: int = CHECKED,
) -> dict[str, Contrast]:
    """Y is measured along its own change, for each pair. Nothing is fitted, so all pairs count."""
    heads = [name for name in model.instrument.heads if name not in model.layers]
    sites, sums = [*model.layers, *heads], Sums()
    runner, parts = model.runner(sites), experiment.parts(np.flatnonzero(experiment.real.any(1)))

    def pairs(title: str, linearize: bool) -> Iterator[tuple]:
        for number, index in enumerate(parts):
            progress(f"{title}: {number + 1} of {len(parts)}")
            other = ModelRun(model, runner, against, index, False)
            run = ModelRun(model, runner, model.data, index, linearize)
            counted = experiment.counted(index, run)
            for each in (run, other):
                require_finite(each.y, counted, logits=metric.logits)
            direction = _direction(
                *(np.where(counted[:, None], e.y, 0) for e in (run, other)), metric
            )
            yield run, other, direction, experiment.units[index] % BLOCKS

    def add(
        name: object, direction: np.ndarray, new: np.ndarray, old: np.ndarray, blocks: np.ndarray
    ) -> None:
        with np.errstate(invalid="ignore"):  # padding and masked logits
            terms = np.where(direction == 0, 0, direction * (new - old))
        sums.add(name, terms.reshape(len(blocks), -1).sum(1), blocks)

    for run, other, direction, blocks in pairs("Ranking by gradients", True):
        add("whole", direction, other.y, run.y, blocks)
        for name, gradient in run.gradients(direction).items():
            add(name, np.nan_to_num(gradient), other.states[name], run.states[name], blocks)
    if not sums.total("whole"):
        raise ValueError("y is the same for against as for the inputs, so there is nothing to rank")

    ranked = sorted(sites, key=lambda name: -abs(sums.total(name)))
    kinds = ([n for n in ranked if (n in model.instrument.heads) == kind] for kind in (False, True))
    top = [name for kind in kinds for name in kind[:checked]]
    for run, other, direction, blocks in pairs("Checking by swaps", False) if top else ():
        for name in top:
            y = run.changed(name, other.states[name] - run.states[name])
            add((name, "swapped"), direction, y, run.y, blocks)
    return {
        name: Contrast(
            sums.estimate(np.divide, [name, "whole"], level),
            sums.estimate(np.divide, [(name, "swapped"), "whole"], level) if name in top else None,
        )
        for name in ranked
    }


def _direction(y: np.ndarray, other: np.ndarray, metric: Metric) -> np.ndarray:
    """c, where c·(y′ − y) is the distance of the two: for logits, their symmetric KL divergence."""
    if metric.logits:
        return probabilities(other) - probabilities(y)
    if y.shape[1] == 1:
        return np.sign(other - y)
    return other - y if metric.root is None else (other - y) @ metric.root @ metric.root.T

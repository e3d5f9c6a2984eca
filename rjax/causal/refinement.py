"""A few gradient steps that bring a swap's output closer to what an algorithm gives."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rjax.causal.algorithms import Algorithm
from rjax.causal.distances import Metric
from rjax.causal.experiment import Experiment
from rjax.causal.variables import Probes, Swap

PAIRS = 32  # in each step
RATE = 0.3


def refined(
    experiment: Experiment,
    layer: str,
    algorithm: Algorithm,
    name: str,
    probes: Probes,
    metric: Metric,
    steps: int,
) -> Swap:
    """Only the write moves, and only where H varies, so the swap still carries just the variable.

    It stays a swap: the probe reads as much change in the variable as it did before.
    """
    swap, generator = probes.swap(name, list(algorithm.variables)), experiment.generator(2)
    spread = probes.spread
    # In white coordinates of H and of what is read, with the probe's own directions held.
    _, sizes, turn = np.linalg.svd(seen := spread @ swap.read, full_matrices=False)
    kept = sizes > 1e-3 * sizes[0]
    whitener = turn[kept].T / sizes[kept]
    held = seen @ whitener

    def with_shift(shift: np.ndarray) -> Swap:
        return Swap(swap.read, swap.write + whitener @ (shift - shift @ held @ held.T) @ spread)

    shift = np.zeros((held.shape[1], len(spread)), np.float32)
    start, step = _optimizer(steps)
    state = start(shift)
    epochs = (experiment.plans(experiment.fitted, generator, PAIRS) for _ in itertools.count())
    for batch in map(
        experiment.batch, itertools.islice(itertools.chain.from_iterable(epochs), steps)
    ):
        y, pull = batch.run.linearized(layer, batch.change(layer, with_shift(shift)))
        found = pull(algorithm.target(batch, metric, name).cotangent(y, batch.y_blocks >= 0))
        read = batch.differences(layer) @ swap.read @ whitener
        gradient = read.T @ np.where(batch.blocks[:, None] >= 0, found, 0) @ spread.T
        update, state = step(np.float32(gradient - gradient @ held @ held.T), state)
        shift = shift + len(shift) ** 0.5 * np.asarray(update)
    return with_shift(shift)


@functools.cache
def _optimizer(steps: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Its `init` and `update`, each as one program: step by step they take a second to compile."""
    import optax  # here, since it is slow to load

    descent = optax.sgd(optax.cosine_decay_schedule(RATE, steps), momentum=0.5)
    optimizer = optax.chain(optax.normalize_by_update_norm(eps=1e-30), descent)
    return jax.jit(optimizer.init), jax.jit(optimizer.update)

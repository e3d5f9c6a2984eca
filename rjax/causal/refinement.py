"""A few gradient steps that bring a swap's output closer to what an algorithm gives."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rjax.causal.algorithms import Algorithm
from rjax.causal.experiment import Experiment
from rjax.causal.probes import Probes
from rjax.numerics.devices import product, to_host
from rjax.routing.metric import Metric
from rjax.sites import edits
from rjax.sites.edits import Subspace

PAIRS = 32  # in each step
RATE = 0.3


def refined(
    experiment: Experiment,
    site: str,
    algorithm: Algorithm,
    name: str,
    probes: Probes,
    metric: Metric,
    steps: int,
) -> Subspace:
    """Return a variable's swap after `steps` on its write, which moves only where H varies.

    It stays a swap: the probe reads as much change in the variable as it did before.
    """
    swap, generator = probes.swap(name, algorithm.variables), experiment.generator(2)
    spread = probes.spread
    # In white coordinates of H and of what is read, with the probe's own directions held.
    _, sizes, turn = np.linalg.svd(seen := spread @ swap.read, full_matrices=False)
    kept = sizes > 1e-3 * sizes[0]
    whitener = turn[kept].T / sizes[kept]
    held = seen @ whitener

    def with_shift(shift: np.ndarray) -> Subspace:
        return Subspace(swap.read, swap.write + whitener @ (shift - shift @ held @ held.T) @ spread)

    shift = np.zeros((held.shape[1], len(spread)), np.float32)
    start, step = _optimizer(steps)
    state = start(shift)
    pairings = (experiment.pairing(experiment.fitted, generator) for _ in itertools.count())
    epochs = (experiment.pairs(metric, pairing, PAIRS) for pairing in pairings)
    for pairs in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        differences = pairs.differences(site)
        edit = edits.add(with_shift(shift).change(differences))
        run = pairs.run.edited({site: edit}, gradients=[site])
        target = algorithm.target(pairs, site, experiment.variables[site], name)
        found = run.vjp(target.cotangent(run.y, run.y_window.real))[site]
        read = product(differences, swap.read @ whitener)  # 0 for those that are only donors
        along = product(read.reshape(-1, len(shift)).T, found.reshape(-1, found.shape[-1]))
        gradient = to_host(along) @ spread.T
        update, state = step(np.float32(gradient - gradient @ held @ held.T), state)
        shift = shift + len(shift) ** 0.5 * np.asarray(update)
    return with_shift(shift)


@functools.cache
def _optimizer(steps: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return `init` and `update` as one program each: step by step they compile for a second."""
    import optax  # here, since it is slow to load

    descent = optax.sgd(optax.cosine_decay_schedule(RATE, steps), momentum=0.5)
    optimizer = optax.chain(optax.normalize_by_update_norm(eps=1e-30), descent)
    return jax.jit(optimizer.init), jax.jit(optimizer.update)

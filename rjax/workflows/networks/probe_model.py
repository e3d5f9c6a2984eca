"""`probe_model`: probing a network's layers for the predictive vectors of a process."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from rjax import processes
from rjax.inputs.arguments import checked_key, require_count
from rjax.models import Run
from rjax.numerics.linalg import matmul
from rjax.processes import Process
from rjax.stats import probe
from rjax.stats.controls import Probes
from rjax.workflows.networks.sequences import (
    activations_by_position,
    filter_batch,
    require_process,
    sample_batch,
    sequence_length,
)


def probe_model(
    model: Any,
    process: Process,
    *,
    layers: Sequence[str] | None = None,
    untrained: Any = None,
    decoy: Process | None = None,
    checkpoints: Sequence[int] | None = None,
    seed: int | None = None,
    sequences: int = 1024,
    length: int | None = None,
    variables: Any = None,
    eval_mode: bool = True,
    key: Array | None = None,
    **options: Any,
) -> Probes:
    """Probe a network's layers for the predictive vectors of a process, beside every control.

    It draws sequences and calls `stats.probe`, with vectors in the process's `predictive_basis`.

    Args:
        model: A `models.Run`; or a model as for `model_views`, and then `untrained` is needed.
        process: The source of the sequences and of the targets.
        layers: Names for `models.capture`. None is the `hidden_layers` of rjax's own models.
        untrained: The model before training or, for Linen, its variables then.
        decoy: Another process on the same symbols. None is a random one of the same dimension.
        checkpoints, seed: For a run: steps to probe, which add a first axis, and which seed.
        sequences, length, variables, eval_mode: As for `model_views`. The model reads one token
            fewer than `length`, as in training.
        key: Chooses the sequences, the decoy, the folds and the shuffle. None is a fixed key.
        options: `ngram` and `ridge`, as for `stats.probe`.

    Returns:
        `Probes`: the held-out `r2` of each layer, its controls, and a `table` of them.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> p, decoy = rjax.processes.mess3(), rjax.processes.mess3(0.3, 0.5)
        >>> model = rjax.models.GRU(3, width=16, rngs=nnx.Rngs(0))
        >>> found = rjax.probe_model(model, p, untrained=model, decoy=decoy, sequences=64, length=8)
        >>> print(found.layers, found.r2 > 0.8)  # high without any training
        ('hidden.0',) [ True]
    """
    require_process(process)
    length = sequence_length(model, length)
    run = model if isinstance(model, Run) else None
    if run is not None:
        model = run.at(seed=seed)
        untrained = run.at(0, seed=seed) if untrained is None else untrained
    elif untrained is None or checkpoints is not None or seed is not None:
        raise ValueError("a bare model needs untrained=, and has no checkpoints or seed")
    layers = getattr(model, "hidden_layers", None) if layers is None else layers
    if not layers or isinstance(layers, str):
        raise ValueError("layers must list the names of the activations to probe")

    sample_key, decoy_key, key = jax.random.split(checked_key(key), 3)
    decoy = _random_like(process, decoy_key) if decoy is None else decoy
    require_process(decoy, "decoy")
    if decoy.symbols != process.symbols:
        raise ValueError(f"decoy has {decoy.symbols} symbols, but process has {process.symbols}")
    tokens = sample_batch(process, sample_key, require_count("sequences", sequences), length - 1)

    def read(model: Any, variables: Any) -> dict[str, Array]:
        return activations_by_position(model, tokens, layers, variables, eval_mode=eval_mode)

    if run is not None and checkpoints is not None:
        trained = (read(run.at(step, seed=seed), None) for step in checkpoints)
    else:
        trained = read(model, variables)
    truth = filter_batch(process, tokens)
    return probe(
        trained,
        matmul(truth.vectors, process.predictive_basis()),
        tokens,
        untrained=read(untrained, None) if variables is None else read(model, untrained),
        decoy=matmul(filter_batch(decoy, tokens).vectors, decoy.predictive_basis()),
        next_token=truth.next_token,
        key=key,
        **options,
    )


def _random_like(process: Process, key: Array) -> Process:
    dimension = max(2, process.dimension)
    if isinstance(process, processes.HMM | processes.GHMM):
        return processes.random_hmm(key, dimension, process.symbols)
    return processes.random_ehmm(key, dimension, process.symbols).local_distribution()

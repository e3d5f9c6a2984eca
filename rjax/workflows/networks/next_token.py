"""Training a network to predict the next token of a process."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from rjax import models
from rjax.inputs.arguments import require_count, require_scalar
from rjax.processes import Process
from rjax.workflows.networks.sequences import require_process, sample_batch


def train_on_process(
    build: Callable[[nnx.Rngs], Any],
    process: Process,
    *,
    length: int,
    steps: int,
    batch: int = 64,
    learning_rate: float = 3e-3,
    optimizer: optax.GradientTransformation | None = None,
    penalty: Callable[[Any, Array], Array] | None = None,
    **options: Any,
) -> models.Run:
    """Train a network to predict the next token of a process, on fresh sequences at every step.

    Args:
        build: From `nnx.Rngs` to a model that reads `length` − 1 tokens and gives their logits.
        process: Any `processes.Process`.
        length: The number of tokens in a sequence.
        steps: The number of updates.
        batch: The number of sequences in each update.
        learning_rate: The peak rate of the default optimiser.
        optimizer: None is AdamW, warmed up to `learning_rate`, which then falls to 0.
        penalty: From the model and the tokens to a term, such as a routing quantity, that is added
            to the loss. The log then has "penalty" and "cross_entropy" too.
        options: Passed to `models.train`. The process and the options above join its `settings`.

    Returns:
        A `models.Run`, whose `optimum` is the least loss that the process allows.

    Example:
        >>> import rjax
        >>> coin = rjax.processes.HMM([[[0.9]], [[0.1]]])
        >>> build = lambda rngs: rjax.models.GRU(2, width=4, rngs=rngs)
        >>> run = rjax.train_on_process(build, coin, length=5, steps=500)
        >>> print(f"{run.history['loss'][0, -1]:.1f} {run.optimum:.3f}")
        0.3 0.325
    """
    require_process(process)
    require_count("length", length, 2)
    require_count("batch", batch)
    logits = jax.eval_shape(lambda: build(nnx.Rngs(0))(np.zeros((1, length - 1), np.int32)))
    shape = getattr(logits, "shape", type(logits).__name__)
    if shape not in [(1, length - short, process.symbols) for short in (0, 1)]:
        raise ValueError(
            f"the model must give {process.symbols} logits at each position, but for one sequence "
            f"of {length - 1} tokens it gives {shape}"
        )

    def penalized(model: Any, tokens: Array) -> tuple[Array, dict[str, Array]]:
        assert penalty is not None
        parts = {
            "cross_entropy": models.next_token_loss(model, tokens),
            "penalty": penalty(model, tokens),
        }
        return parts["cross_entropy"] + parts["penalty"], parts

    settings = {"length": length, "batch": batch, "process_fingerprint": _fingerprint(process)}
    settings |= {"penalized": penalty is not None} | dict(options.pop("settings", None) or {})
    if optimizer is None:
        optimizer = _warmed_adamw(learning_rate, require_count("steps", steps))
        settings |= {"learning_rate": float(learning_rate), "steps": steps}
    if "optimum" not in options:
        options["optimum"] = float(process.optimal_loss(length).value[-shape[1] :].mean())
    return models.train(
        build,
        lambda key: sample_batch(process, key, batch, length),
        models.next_token_loss if penalty is None else penalized,
        optimizer=optimizer,
        steps=steps,
        settings=settings,
        **options,
    )


def _warmed_adamw(rate: float, steps: int) -> optax.GradientTransformation:
    require_scalar("learning_rate", rate)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.01))


def _fingerprint(process: Process) -> float:
    """Hash the process to a float that changes with any parameter, but hardly with rounding."""
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(process)], dtype=float)
    return float((2 + np.cos(np.arange(len(values)))) @ (values + values**2 + np.abs(values)))

"""Networks that predict the next token of a process."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import linen, nnx
from jax import Array

from rjax import models
from rjax.numerics.arguments import checked_symbols
from rjax.numerics.checks import require_count, require_scalar
from rjax.processes import EHMM, Process

_DEFAULT_LENGTH = 24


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
    """Train on fresh sequences of `length` tokens, with the optimal loss logged beside the loss.

    Args:
        build: From `nnx.Rngs` to a model that reads `length` − 1 tokens and gives their logits.
        optimizer: None is AdamW, warmed up to `learning_rate`, which then falls to 0.
        penalty: From the model and the tokens to a term, such as a routing quantity, that is added
            to the loss. The log then has "penalty" and "cross_entropy" too.
        options: Those of `models.train`.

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
    if logits.shape not in [(1, length - short, process.symbols) for short in (0, 1)]:
        raise ValueError(
            f"the model must give {process.symbols} logits at each position, but for one sequence "
            f"of {length - 1} tokens it gives the shape {logits.shape}"
        )

    def penalized(model: Any, tokens: Array) -> tuple[Array, dict[str, Array]]:
        assert penalty is not None
        parts = {
            "cross_entropy": models.next_token_loss(model, tokens),
            "penalty": penalty(model, tokens),
        }
        return parts["cross_entropy"] + parts["penalty"], parts

    return models.train(
        build,
        lambda key: sample_batch(process, key, batch, length),
        models.next_token_loss if penalty is None else penalized,
        optimizer=optimizer or _warmed_adamw(learning_rate, require_count("steps", steps)),
        steps=steps,
        optimum=float(process.optimal_loss(length).value[-logits.shape[1] :].mean()),
        **options,
    )


def _warmed_adamw(rate: float, steps: int) -> optax.GradientTransformation:
    require_scalar("learning_rate", rate)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.01))


def require_process(process: Any, name: str = "process") -> None:
    if isinstance(process, EHMM):
        raise ValueError(f"{name} is an EHMM; give its local or its global distribution")
    if not isinstance(process, Process):
        raise ValueError(f"{name} must come from rjax.processes, not be a {type(process).__name__}")


@functools.partial(jax.jit, static_argnums=(2, 3))
def sample_batch(process: Process, key: Array, count: int, length: int) -> Array:
    return jax.vmap(lambda key: process.sample(key, length))(jax.random.split(key, count))


def trained_length(model: Any) -> int:
    """The longest sequence that the model can have been trained on."""
    context = getattr(model, "context", None)
    return context + 1 if isinstance(context, int) else _DEFAULT_LENGTH


def activations_by_position(
    model: Any, tokens: Array, layers: Sequence[str], variables: Any
) -> dict[str, Array]:
    """(sequences, positions, width) for each layer, where the last position has read all tokens."""
    if isinstance(model, models.Transformer | models.GRU):
        checked_symbols(tokens, model.embed.symbols)  # under `jit` this could only give NaN
    if isinstance(model, nnx.Module) and variables is None:
        found = _capture_nnx(*nnx.split(model), tokens, tuple(layers))
    elif isinstance(model, linen.Module):
        capture = functools.partial(models.capture, model, layers=layers)
        found = jax.jit(capture)(tokens, variables=variables)
    else:
        found = models.capture(model, tokens, layers=layers, variables=variables)
    count, length = tokens.shape
    for name, value in found.items():
        shape = getattr(value, "shape", ())
        if shape[:2] not in ((count, length), (count, length + 1)):
            raise ValueError(
                f"layer {name!r} must have a row for each of {count} sequences of {length} tokens, "
                f"and perhaps one for BOS, but it is {shape or type(value).__name__}"
            )
    return {name: found[name].reshape(*found[name].shape[:2], -1) for name in layers}


@functools.partial(jax.jit, static_argnums=(0, 3))
def _capture_nnx(graph: Any, state: Any, tokens: Array, layers: tuple[str, ...]) -> dict:
    return models.capture(nnx.merge(graph, state), tokens, layers=layers)

"""Batches of sequences from a process, and a model's activations on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from rjax import models
from rjax.inputs.arguments import as_array, checked_symbols, require, require_all, require_count
from rjax.numerics.derivatives import nan_unless
from rjax.processes import EHMM, Process
from rjax.processes.base import Trace

_DEFAULT_LENGTH = 24


def require_process(process: Any, name: str = "process") -> None:
    if isinstance(process, EHMM):
        raise ValueError(f"{name} is an EHMM; give its local or its global distribution")
    if not isinstance(process, Process):
        raise ValueError(f"{name} must come from rjax.processes, not be a {type(process).__name__}")


@jax.jit(static_argnums=(2, 3))
def sample_batch(process: Process, key: Array, count: int, length: int) -> Array:
    return jax.vmap(lambda key: process.sample(key, length))(jax.random.split(key, count))


@jax.jit
def filter_batch(process: Process, tokens: Array) -> Trace:
    return jax.vmap(process.filter)(tokens)


def sequence_length(model: Any, length: int | None) -> int:
    """Return `length`, or else a guess at the length of the model's training sequences."""
    if length is not None:
        return require_count("length", length, 2)
    if isinstance(model, models.Run):
        return model.settings.get("length") or sequence_length(model.model, None)
    context = getattr(model, "context", None)
    return context + 1 if isinstance(context, int) else _DEFAULT_LENGTH


def checked_mask(mask: Any, shape: tuple[int, ...]) -> Array | np.ndarray:
    """Return a mask of real positions as booleans, in NumPy unless it is traced."""
    mask = as_array("mask", mask)
    if mask.shape != shape:
        raise ValueError(f"mask must have shape {shape}, one entry a position, not {mask.shape}")
    message = "mask{place} is {value}, but it must be 1 at real positions and 0 at padding"
    require_all((mask == 0) | (mask == 1), mask, message)
    return mask != 0


def activations_by_position(
    model: Any, tokens: Array, layers: Sequence[str], variables: Any, *, eval_mode: bool = True
) -> dict[str, Array]:
    """Return (sequences, positions, width) for each layer; the last position read all tokens."""
    if isinstance(model, models.Transformer | models.GRU):
        checked_symbols(tokens, model.embed.symbols)  # under `jit` this could only give NaN
    options: dict[str, Any] = {"layers": tuple(layers), "eval_mode": eval_mode}
    if isinstance(model, nnx.Module) and variables is None:
        read = functools.partial(_capture_nnx, *nnx.split(model), **options)
    else:
        capture = jax.jit(functools.partial(models.capture, model, **options))
        read = functools.partial(capture, variables=variables)
    found, disturbed = read(tokens), read(_with_other_last_tokens(tokens))

    activations, (count, length) = {}, tokens.shape
    for name in layers:
        shape = getattr(found[name], "shape", ())
        if shape[:2] not in ((count, length), (count, length + 1)):
            raise ValueError(
                f"layer {name!r} must have a row for each of {count} sequences of {length} tokens, "
                f"and perhaps one for BOS, but it is {shape or type(found[name]).__name__}; "
                f"one of several calls, or one step of a scan, is '{name}[i]'"
            )
        causal = require(
            _ignores_the_future(found[name], disturbed[name]),
            f"layer {name!r} sees later tokens: the model is not causal, or the second axis of "
            "this layer is not its positions",
        )
        activations[name] = nan_unless(causal, found[name].reshape(*shape[:2], -1))
    return activations


@jax.jit
def _with_other_last_tokens(tokens: Array) -> Array:
    return tokens.at[:, -1].set((tokens[:, -1] + 1) % (tokens.max() + 1))


@jax.jit
def _ignores_the_future(found: Array, disturbed: Array) -> Array:
    moved = abs(found[:, :-1] - disturbed[:, :-1]).max(initial=0)
    return ~(moved > 1e-4 * abs(found).max())  # NaN passes, for a later check to name


@jax.jit(static_argnames=("graph", "layers", "eval_mode"))
def _capture_nnx(
    graph: Any, state: Any, tokens: Array, layers: tuple[str, ...], eval_mode: bool
) -> dict:
    return models.capture(nnx.merge(graph, state), tokens, layers=layers, eval_mode=eval_mode)

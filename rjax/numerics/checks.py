"""Checks on values: they raise where they can, and return a flag where the value is traced."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.batches import Batch, fold_batches
from rjax.numerics.collectives import Axes
from rjax.numerics.control import is_traced
from rjax.numerics.shards import RowSplit, find_split, on_shards

Valid = Array | bool


def all_of(flags: Iterable[Valid]) -> Valid:
    return functools.reduce(operator.and_, flags, True)


def require(ok: Any, message: str) -> Valid:
    if is_traced(ok):
        return ok
    if not ok:
        raise ValueError(message)
    return True


def require_all(good: Any, values: Any, message: str) -> Valid:
    """`message` may name the {place} and the {value} of the first entry that is not good."""
    if is_traced(good):
        return good.all()
    if not np.all(good):
        index = tuple(np.argwhere(~np.asarray(good))[0].tolist())
        place = str(list(index)) if index else ""
        raise ValueError(message.format(place=place, value=f"{np.asarray(values)[index]:.7g}"))
    return True


def require_concrete(caller: str, tree: Any) -> None:
    if is_traced(tree):
        raise ValueError(f"{caller} needs values, so it cannot run under jit, vmap or grad")


def require_scalar(name: str, value: Any, *, zero_ok: bool = False) -> Valid:
    """`value` must be one finite number, positive or, if allowed, zero."""
    numeric = isinstance(value, int | float | np.number | np.ndarray | Array)
    if not numeric or np.shape(value) != ():
        raise ValueError(f"{name} must be one number, not {value!r}; vmap over it to try several")
    if not is_traced(value):
        value = float(value)
    ok = ((value >= 0) if zero_ok else (value > 0)) & (value < np.inf)
    wanted = "not negative" if zero_ok else "positive"
    return require(ok, f"{name} must be finite and {wanted}, not {value}")


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be a static integer of at least {minimum}, not {value!r}")
    return int(value)


def require_entries(
    name: str, data: Array, problem: str, accept: Callable[..., Array], *options: Any
) -> Valid:
    """Every entry must pass `accept(data, *options)`; the error names the first row that fails."""
    if not len(data):
        return True
    remaining = evaluate_now(_rows_from_first_bad, data, accept, options, find_split(data))
    if is_traced(remaining):
        return remaining == 0
    return require(int(remaining) == 0, f"{name} has {problem} in row {len(data) - int(remaining)}")


def require_finite(name: str, data: Array) -> Valid:
    if not jnp.issubdtype(data.dtype, jnp.floating):
        return True
    return require_entries(name, data, "NaN or infinity", jnp.isfinite)


def evaluate_now(function: Callable[..., Any], data: Any, *options: Any) -> Any:
    """Call `function` at once if `data` is concrete, even inside the caller's `jit`."""
    if is_traced(data):
        return function(jax.lax.stop_gradient(data), *options)
    # Folding constants reaches into nested programs, where a collective cannot run alone.
    with jax.core.eval_context() if find_split(data) else jax.ensure_compile_time_eval():
        return function(data, *options)


@jax.jit(static_argnums=(1, 2, 3))
def _rows_from_first_bad(
    data: Array, accept: Callable[..., Array], options: tuple, split: RowSplit | None
) -> Array:
    def count(batch: Batch) -> Array:
        good = accept(batch.rows, *options).all(tuple(range(1, data.ndim)))
        return jnp.max(jnp.where(good, 0, len(data) - batch.positions))

    def search(axes: Axes, rows: Array) -> Array:
        return fold_batches(count, jnp.maximum, rows, None, jnp.float32, axes)

    return on_shards(search, split, data)

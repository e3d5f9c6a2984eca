"""Checks on values: they raise where they can, and return a flag where the value is traced."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.control import is_traced

Valid = Array | bool


def all_of(flags: Iterable[Valid]) -> Valid:
    return functools.reduce(operator.and_, flags, True)


def require(ok: Any, message: str) -> Valid:
    if is_traced(ok):
        return ok
    if not ok:
        raise ValueError(message)
    return True


def require_scalar(name: str, value: Any, *, zero_ok: bool = False) -> Valid:
    """`value` must be one finite number, positive or, if allowed, zero."""
    if not isinstance(value, numbers.Real | np.ndarray | Array) or np.shape(value) != ():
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
    row = evaluate_now(_first_bad_row, data, accept, options)
    if is_traced(row):
        return row == len(data)
    return require(int(row) == len(data), f"{name} has {problem} in row {int(row)}")


def require_finite(name: str, data: Array) -> Valid:
    if not jnp.issubdtype(data.dtype, jnp.floating):
        return True
    return require_entries(name, data, "NaN or infinity", jnp.isfinite)


def evaluate_now(function: Callable[..., Any], data: Any, *options: Any) -> Any:
    """Call `function` at once if `data` is concrete, even inside the caller's `jit`."""
    if is_traced(data):
        return function(jax.lax.stop_gradient(data), *options)
    with jax.ensure_compile_time_eval():
        return function(data, *options)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _first_bad_row(data: Array, accept: Callable[..., Array], options: tuple[Any, ...]) -> Array:
    rows = jax.lax.broadcasted_iota(jnp.int32, data.shape, 0)
    return jnp.min(jnp.where(accept(data, *options), len(data), rows), initial=len(data))

"""Checks on a user's numbers, keys and arrays.

A check raises where it can. On a traced value it returns a flag instead, which turns results NaN.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.tables import is_text, plain
from rjax.numerics.backend import evaluate_now, is_traced, stays_in_jax

Valid = Array | bool
_FIXED_SEED = np.zeros(2, np.uint32)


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


def checked_ranks(k: int | tuple[int, int], name: str = "k") -> tuple[int, int]:
    if not isinstance(k, tuple | list):
        k = (k, k)
    if len(k) != 2:
        raise ValueError(f"{name} must be one integer, or (encoder, decoder), not {k!r}")
    return require_count(name, k[0]), require_count(name, k[1])


def one_each(option: str, value: Any, names: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, tuple | list):
        return dict.fromkeys(names, value)
    if len(value) != len(names):
        raise ValueError(
            f"{option} must be one value, or one for each of {', '.join(names)}; got {len(value)}"
        )
    return dict(zip(names, value, strict=True))


def as_layers(name: str, layers: Any) -> dict[str, Any]:
    """Views by the names that errors should use."""
    is_stack = len(getattr(layers, "shape", ())) >= 3
    if not (is_stack or isinstance(layers, Sequence | Mapping)) or not len(layers):
        raise ValueError(f"{name} must be a list of one or more views, or a (layers, N, d) array")
    if is_stack and isinstance(layers, Array) and not stays_in_jax(layers):
        layers = np.asarray(layers)
    items = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    return {f"{name}[{place!r}]": layer for place, layer in items}


def as_numbers(name: str, data: Any) -> Array | np.ndarray:
    """A real array, in NumPy if it came from the host or is to be used there."""
    array = plain(name, data)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        held = "text, which needs the kernel Delta or Hamming" if is_text(array) else array.dtype
        raise ValueError(f"{name} must hold real numbers, not {held}")
    return array


def as_array(name: str, data: Any) -> Array | np.ndarray:
    """A real array, in NumPy unless it is traced, so that checks on it can raise."""
    return jnp.asarray(data) if is_traced(data) else np.asarray(as_numbers(name, data))


def checked_symbols(tokens: Any, symbols: int) -> tuple[Array | np.ndarray, Valid]:
    """Tokens of any shape as int32, and whether they are all in range."""
    tokens = as_array("tokens", tokens)
    if tokens.size and jnp.issubdtype(tokens.dtype, jnp.floating):
        raise ValueError(f"tokens must be integers, not {tokens.dtype}")
    if tokens.dtype.itemsize < 4:
        tokens = tokens.astype(np.int32)
    message = f"tokens{{place}} is {{value}}, but the symbols are 0 to {symbols - 1}"
    valid = require_all((tokens >= 0) & (tokens < symbols), tokens, message)
    return tokens.astype(np.int32), valid


def compute_dtype(*arrays: Array | np.ndarray | None) -> np.dtype:
    """float64 if it is enabled and some array has it, else float32."""
    wide = any(a is not None and a.dtype.kind == "f" and a.dtype.itemsize >= 8 for a in arrays)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64) if wide else np.float32)


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if anything is traced; else NumPy, which has float64 and compiles nothing."""
    return jnp if is_traced(trees) else np


def checked_key(key: Any) -> Array:
    """A typed key; None is a fixed one."""
    if key is None:
        return jax.random.key(0)
    if not isinstance(key, Array | np.ndarray):
        raise ValueError(f"key must be a JAX random key such as jax.random.key(0), not {key!r}")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.dtype != np.uint32 or key.ndim != 1:
            raise ValueError(f"key must be a JAX random key, not {key.dtype} of shape {key.shape}")
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if key.shape != ():
        raise ValueError(f"key must be one key, not {key.shape} of them; vmap over it")
    return cast(Array, key)


def seed_from(key: Any) -> Any:
    """Two words that stand for any kind of key, and can be saved. They are NumPy unless traced."""

    def words(key: Any) -> Any:
        data = jax.random.key_data(key := checked_key(key))
        return as_array("key", data if data.shape == (2,) else jax.random.bits(key, (2,), "uint32"))

    return _FIXED_SEED if key is None else evaluate_now(words, key)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # a function that is not written in Python
        return {}

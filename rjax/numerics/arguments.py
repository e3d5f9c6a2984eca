"""From what a user passes to arrays and keys."""

import sys
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.checks import Valid, require_all
from rjax.numerics.control import is_traced


def as_numbers(name: str, data: Any) -> Array | np.ndarray:
    """A real array, left on the host if it came from there."""
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries; fill them, and give their rows weight 0")
    try:
        array = data if isinstance(data, Array) else np.asarray(_released(data))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if isinstance(array, np.ndarray):
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return array


def _released(data: Any) -> Any:
    """NumPy refuses a PyTorch tensor that is in a graph, on a GPU, or in bfloat16."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(data, torch.Tensor):
        return data
    tensor = data.detach().cpu()
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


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

"""Padded sequences: a token that the mask leaves out is read as if it were not there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.inputs.arguments import Valid, as_array, checked_symbols, namespace, require_all
from rjax.processes.operators import Values


def checked_tokens(tokens: Any, mask: Any, symbols: int) -> tuple[Values, Values | None, Valid]:
    """Return tokens of any shape with 0 for padding, the mask as booleans, and their validity."""
    if mask is None:
        tokens, valid = checked_symbols(tokens, symbols)
        return tokens, None, valid
    tokens, mask = as_array("tokens", tokens), as_array("mask", mask)
    if mask.shape != tokens.shape:
        raise ValueError(f"mask must have the shape of tokens, {tokens.shape}, not {mask.shape}")
    message = (
        "mask{place} is {value}, but must be 1 or True for a token, and 0 or False for padding"
    )
    binary = require_all((mask == 0) | (mask == 1), mask, message)
    mask = mask != 0
    tokens, valid = checked_symbols(namespace(tokens, mask).where(mask, tokens, 0), symbols)
    return tokens, mask, valid & binary


def checked_sequence(tokens: Any, mask: Any, symbols: int) -> tuple[Values, Values | None, Valid]:
    """As `checked_tokens`, for one sequence."""
    tokens, mask, valid = checked_tokens(tokens, mask, symbols)
    if tokens.ndim != 1:
        raise ValueError(
            f"tokens must be one sequence, of shape (length,), not {tokens.shape}; "
            "vmap over a batch"
        )
    return tokens, mask, valid


def scan_tokens(
    step: Callable[[Any, Array], tuple[Any, Any]], state: Any, tokens: Array, mask: Array | None
) -> tuple[Any, Any]:
    """`lax.scan` over tokens, in which padding leaves the state as it was."""
    if mask is None:
        return lax.scan(step, state, tokens)

    def step_or_stay(state: Any, position: tuple[Array, Array]) -> tuple[Any, Any]:
        symbol, real = position
        moved, output = step(state, symbol)
        return jax.tree.map(lambda new, old: jnp.where(real, new, old), moved, state), output

    return lax.scan(step_or_stay, state, (tokens, mask))


def packed(tokens: Values, mask: Values) -> Values:
    """Move each sequence's real tokens to its front, in order."""
    xp = namespace(tokens, mask)
    return xp.take_along_axis(tokens, xp.argsort((~mask).astype(np.int32), stable=True), -1)

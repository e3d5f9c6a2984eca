"""The forward filter of an HMM, with an exponent for each state so that none underflows.

Scaling the belief as a whole is not enough. After a long run that speaks against one state, its
probability would round to 0, and a symbol that only it emits would look impossible.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rjax.numerics import linalg
from rjax.processes.operators import Operators
from rjax.processes.padding import scan_tokens

_SMALL = -32  # above 2 to this power, a probability is held as it is
_UNREACHED = -(2**30)


class _Belief(NamedTuple):
    """The probabilities `digits` · 2^`exponents`."""

    digits: Array
    exponents: Array


def filter_beliefs(
    operators: Operators, start: Array, tokens: Array, mask: Array | None
) -> tuple[Array, Array]:
    """The belief after each prefix, and the log-probability of each token given its prefix."""
    if operators.sources is not None:
        return _filter_scaled(operators, start, tokens, mask)
    # If whatever can reach a state can reach it from every state, no probability gets small.
    entries = operators.entries
    mixes = ((entries.max(1) == 0) | (entries.min(1) > 2.0**_SMALL)).all()
    return lax.cond(mixes, _filter_plain, _filter_scaled, operators, start, tokens, mask)


def _filter_plain(
    operators: Operators, start: Array, tokens: Array, mask: Array | None
) -> tuple[Array, Array]:
    def step(belief: Array, symbol: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = operators.apply(belief, symbol)
        total = joint.sum()
        return joint / linalg.nonzero(total), (belief, total)

    last, (beliefs, totals) = scan_tokens(step, start, tokens, mask)
    return jnp.vstack([beliefs, last]), linalg.safe_log(totals)


def _filter_scaled(
    operators: Operators, start: Array, tokens: Array, mask: Array | None
) -> tuple[Array, Array]:
    def plain(belief: _Belief) -> Array:
        return belief.digits * _power_of_two(belief.exponents, start.dtype)

    def step(belief: _Belief, symbol: Array) -> tuple[_Belief, tuple[Array, Array]]:
        updated, log_prob = _update(operators, belief, symbol)
        return updated, (plain(belief), log_prob)

    first = _Belief(start, jnp.zeros(start.shape, jnp.int32))
    last, (beliefs, log_probs) = scan_tokens(step, first, tokens, mask)
    return jnp.vstack([beliefs, plain(last)]), log_probs


def _update(operators: Operators, belief: _Belief, symbol: Array) -> tuple[_Belief, Array]:
    dtype = belief.digits.dtype
    entries = operators.entries[symbol]
    terms = operators.incoming(belief.digits, symbol) * entries
    incoming = operators.incoming(belief.exponents, symbol)
    tops = jnp.where(terms != 0, incoming, _UNREACHED).max(0)
    peak, reached = tops.max(), tops > _UNREACHED
    tops = jnp.where(reached, tops, peak)
    # Only an entry of 0 is scaled up. That is for its gradient, and the cap keeps this finite.
    shifts = jnp.minimum(incoming - tops, jnp.where(entries == 0, jnp.finfo(dtype).maxexp // 2, 0))
    digits = (terms * _power_of_two(shifts, dtype)).sum(0)

    exponents = jnp.maximum(tops - peak, _UNREACHED // 2)
    total = (digits * _power_of_two(exponents, dtype)).sum()
    digits = digits / linalg.nonzero(total)
    sizes = exponents + _exponent_of(digits)
    kept = jnp.where(reached & (sizes < _SMALL), sizes, 0)
    log_prob = linalg.safe_log(total) + peak.astype(dtype) * math.log(2)
    return _Belief(digits * _power_of_two(exponents - kept, dtype), kept), log_prob


def _power_of_two(exponents: Array, dtype: DTypeLike) -> Array:
    """Return 2^`exponents` exactly, or 0 below the dtype's range."""
    info = jnp.finfo(dtype)
    bias = info.maxexp - 1
    biased = (jnp.clip(exponents, -bias, bias) + bias).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def _exponent_of(values: Array) -> Array:
    info = jnp.finfo(values.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), jnp.dtype(f"int{info.bits}"))
    return (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)

"""Routing across two moments: past → state → later state → future."""

import dataclasses
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from rjax.inputs.arguments import one_each, require_count
from rjax.kernels.dot import Linear
from rjax.kernels.labels import Delta
from rjax.mechanics import windows
from rjax.mechanics.series import Series, as_states
from rjax.mechanics.spectrum import read_source, spectra_at, weighted_pair
from rjax.numerics import linalg
from rjax.numerics.linalg import host_matmul, matmul
from rjax.numerics.pytree import pytree, showing
from rjax.numerics.whitening import whitening
from rjax.numerics.words import all_words
from rjax.routing.definition import cca
from rjax.routing.options import KernelOption
from rjax.routing.results import CCA
from rjax.solvers.interface import Ridge

_MOST_STATES = 1024


@pytree
class TwoSlice:
    """The routing from the past, through two states `lag` steps apart, to the future.

    Attributes:
        R: R[j, k] is the covariance of encoder mode j of the first state with decoder mode k of
            the second. Centring removes one dimension, so n states give at most n − 1 modes.
        transition: The same in the basis of states. For labels, P(second | first): the transition
            matrix to the power `lag`. For vectors, the matrix A with second ≈ first A, centred.
        encoder, decoder: The `cca` of (past, first state) and of (future, second state).
    """

    R: Float[Array, "k k"]
    transition: Float[Array, "states states"]
    encoder: CCA
    decoder: CCA

    __repr__ = showing("sigma", "R", "tau", "transition", "converged")

    @property
    def sigma(self) -> Float[Array, " k"]:
        return self.encoder.correlations

    @property
    def tau(self) -> Float[Array, " k"]:
        return self.decoder.correlations

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.encoder.converged & self.decoder.converged


def two_slice(
    source: Any,
    *,
    lag: int = 1,
    states: Any = None,
    past: int = 3,
    future: int = 3,
    k: int = 8,
    mask: Any = None,
    categorical: bool | None = None,
    kernel: KernelOption | None = None,
    ridge: Ridge | None = None,
    key: Array | None = None,
) -> TwoSlice:
    """Route the past to the future through the states at two moments `lag` steps apart.

    R = wᵀ (Z₁ᵀ Z₂) w̃, for the whitened states Z₁ and Z₂. For an HMM the states are its hidden ones,
    and the answer is exact. For a series it is in-sample; `decay` tests whether anything survives
    the lag.

    Args:
        source: An HMM, or a series as for `past_future`.
        lag: The steps between the two states.
        states: For a series: labels or vectors, laid out like it, where entry t comes before step
            t; one more at the end is ignored. None is the series's kernel causal states.
        past, future, k, mask, categorical, kernel, ridge, key: As for `past_future`. The mask
            applies to the states too; `categorical`, `kernel` and `ridge` do not.

    Returns:
        A `TwoSlice`: `sigma`, `R` and `tau`, and the `transition` between the states.

    Example:
        >>> import rjax
        >>> two = rjax.mechanics.two_slice(rjax.processes.two_state(flip=0.1), lag=2, k=1)
        >>> print(f"{abs(two.R[0, 0]):.3f} {two.transition[0, 1]:.3f}")
        0.640 0.180
    """
    sizes = (
        require_count("past", past),
        require_count("lag", lag, 0),
        require_count("future", future),
    )
    source = read_source(source, mask, categorical, kernel)
    if isinstance(source, Series):
        given = None if states is None else as_states(states, mask, source)
        return _of_series(source, given, *sizes, kernel, ridge, k=k, key=key)
    if states is not None or not hasattr(source, "sample_with_states"):
        raise ValueError("a process must be an HMM, without states=; or else pass a sample of it")
    return _of_hmm(source, *sizes, kernel, ridge, k=k, key=key)


def _of_hmm(
    hmm: Any, past: int, lag: int, future: int, kernel: Any, ridge: Any, **options: Any
) -> TwoSlice:
    if kernel is None:
        kernel = [windows.exact_kernel(hmm.symbols, length) for length in (past, future)]
    before, step, after = hmm.window_factors(past, future)
    transition = windows.power(step, lag)
    joint = before.sum(0)[:, None] * transition
    labels = all_words(hmm.dimension, 1)
    encoder, decoder = (
        weighted_pair(
            all_words(hmm.symbols, length),
            labels,
            table,
            table > 0,
            (window_kernel, Delta(hmm.dimension)),
            (ridge, 0.0),
            **options,
        )
        for length, table, window_kernel in zip(
            (past, future), (before, after.T * joint.sum(0)), _window_kernels(kernel), strict=True
        )
    )
    first, second = _state_modes(encoder, labels), _state_modes(decoder, labels)
    routing = host_matmul(host_matmul(first.T, joint), second)
    return TwoSlice(routing, jnp.asarray(transition), encoder, decoder)


def _of_series(
    series: Series,
    states: Series | None,
    past: int,
    lag: int,
    future: int,
    kernel: Any,
    ridge: Any,
    **options: Any,
) -> TwoSlice:
    starts, sequences = series.starts(past + lag + future)
    if states is None:
        spectrum = spectra_at(series, past, future, [0], kernel, ridge, **options)[0]
        pasts = (series.windows(starts + shift, past) for shift in (0, lag))
        in_places = dataclasses.replace(spectrum, alphabet=None)  # as the windows already are
        first, second = map(in_places.states, pasts)
        classes = None
    else:
        first, second, classes = _given_states(states, series, starts + past, sequences, lag)

    if kernel is None:
        kernel = [series.default_kernel(length) for length in (past, future)]
    outer = series.windows(starts, past), series.windows(starts + past + lag, future)
    state_kernel = Linear() if classes is None else Delta(classes)
    encoder, decoder = (
        cca(rows, state, kernel=(window_kernel, state_kernel), ridge=(ridge, 0.0), **options)
        for rows, state, window_kernel in zip(
            outer, (first, second), _window_kernels(kernel), strict=True
        )
    )
    w, w_tilde = _state_modes(encoder, first), _state_modes(decoder, second)
    routing = matmul(w.T, w_tilde) / len(starts)
    return TwoSlice(routing, _transition(first, second, classes), encoder, decoder)


def _given_states(
    given: Series, series: Series, steps: np.ndarray, sequences: np.ndarray, lag: int
) -> tuple[Any, Any, int | None]:
    """Return the states before `steps` and `lag` later, and the number of labels or None."""
    same_count = len(given.lengths) == len(series.lengths)
    if not same_count or not np.isin(extra := given.lengths - series.lengths, (0, 1)).all():
        raise ValueError("states must have an entry for each step of each sequence, or one more")
    classes = None if given.alphabet is None else len(given.alphabet)
    if classes is not None and (classes > _MOST_STATES or given.values.shape[1] > 1):
        raise ValueError(
            f"states must be floats, or single labels of at most {_MOST_STATES:,} kinds"
        )
    steps = steps + (np.cumsum(extra) - extra)[sequences]
    return given.values[steps], given.values[steps + lag], classes


def _transition(first: Any, second: Any, classes: int | None) -> Array:
    if classes is not None:
        counts = jnp.zeros((classes, classes)).at[first[:, 0], second[:, 0]].add(1)
        return counts / counts.sum(1, keepdims=True)
    first, second = (jnp.asarray(state - state.mean(0)) for state in (first, second))
    root = whitening(linalg.symmetrize(matmul(first.T, first))).matrix
    return matmul(root, matmul(matmul(first, root).T, second))


def _state_modes(pair: CCA, states: Any) -> Array:
    return cast(Array, pair.scores(b=states).b)


def _window_kernels(kernel: Any) -> list[Any]:
    return list(one_each("kernel", kernel, ["past", "future"]).values())

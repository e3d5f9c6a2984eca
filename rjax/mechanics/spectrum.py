"""The canonical correlations of the past and the future, and how they fall with the gap."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import namespace, one_each, require_count
from rjax.mechanics import windows
from rjax.mechanics.results import Decay, PastFuture
from rjax.mechanics.series import Series, as_series
from rjax.numerics import linalg
from rjax.numerics.backend import is_traced
from rjax.numerics.words import all_words
from rjax.routing.definition import cca
from rjax.routing.options import KernelOption, Method, RidgeOption
from rjax.routing.results import CCA
from rjax.solvers.interface import Relative
from rjax.stats.evaluate import evaluate
from rjax.stats.splits import FEWEST_GROUPS

_EXACT_RIDGE = Relative(1e-3)


def past_future(
    source: Any,
    *,
    past: int = 3,
    future: int = 3,
    gap: int = 0,
    k: int = 8,
    mask: Any = None,
    categorical: bool | None = None,
    kernel: KernelOption | None = None,
    ridge: RidgeOption = None,
    method: Method | None = None,
    key: Array | None = None,
) -> PastFuture:
    """Find the modes that the past shares with the future, by kernel CCA of a window of each.

    For a process the answer is exact: every pair of windows from its start, weighted by its
    probability. For a series, the modes are fitted on one half and tested on the other.

    Args:
        source: A process. Or a series: a string, (steps,), (steps, d) of amounts,
            (sequences, steps, d), or a list of arrays, one for each sequence.
        past, future: The lengths of the two windows.
        gap: The unseen steps between them.
        k: The number of modes.
        mask: (steps,) or (sequences, steps), or a list with one for each sequence. It is false at
            padding, which is left out. With it, `source` may be (sequences, steps) too.
        categorical: Whether the values are symbols, or amounts such as counts. None takes text for
            symbols and floats for amounts, and tells integers by their histogram and their order.
        kernel: One, or (past, future). None is `RBF` for amounts and `Delta` on whole windows for
            symbols, or `Hamming` where a series's window has over 1,024 possible words.
        ridge: None is the default of `cca` for a series. For a process it is 0, or `Relative(1e-3)`
            for a kernel without finite features.
        method: As for `cca`.
        key: Chooses landmarks, frequencies and the draws of the test. None is a fixed key.

    Returns:
        A `PastFuture`: the correlations `sigma`, their `strengths`, and the `states` of any pasts.

    Example:
        >>> import rjax
        >>> spectrum = rjax.mechanics.past_future(rjax.processes.golden_mean())
        >>> print(f"{spectrum.sigma[0]:.3f}", spectrum.complexity())
        0.500 1
    """
    source = read_source(source, mask, categorical, kernel)
    return spectra_at(source, past, future, [gap], kernel, ridge, k=k, method=method, key=key)[0]


def decay(
    source: Any,
    gaps: Sequence[int],
    *,
    past: int = 3,
    future: int = 3,
    k: int = 8,
    mask: Any = None,
    categorical: bool | None = None,
    kernel: KernelOption | None = None,
    ridge: RidgeOption = None,
    method: Method | None = None,
    key: Array | None = None,
) -> Decay:
    """Measure how fast the correlations of the past and the future fall as the gap grows.

    Args:
        source, past, future, k, mask, categorical, kernel, ridge, method, key: As for
            `past_future`.
        gaps: The numbers of unseen steps between the windows. All use the same pasts.

    Returns:
        A `Decay`: `sigma` at each gap, and in `rates` the factor by which each mode falls per step.

    Example:
        >>> import rjax
        >>> process = rjax.processes.two_state(flip=0.1)
        >>> found = rjax.mechanics.decay(process, range(3), past=1, future=1, k=1)
        >>> print(f"{found.rates[0]:.3f}")  # 1 − 2 × flip
        0.800
    """
    if np.ndim(gaps) != 1 or not len(gaps):
        raise ValueError(f"gaps must list some integers, such as range(5), not {gaps!r}")
    source = read_source(source, mask, categorical, kernel)
    spectra = spectra_at(source, past, future, gaps, kernel, ridge, k=k, method=method, key=key)

    def stacked(name: str) -> Any:
        values = [getattr(spectrum, name) for spectrum in spectra]
        return None if values[0] is None else jnp.stack(values)

    steps = jnp.asarray(np.array(gaps))
    fields = {name: stacked(name) for name in ("sigma", "held_out", "p_values", "converged")}
    return Decay(gaps=steps, rates=_rates(steps, stacked("strengths")), **fields)


def weighted_pair(
    left: np.ndarray,
    right: np.ndarray,
    table: Any,
    present: Any,
    kernel: Any,
    ridge: Any,
    **options: Any,
) -> CCA:
    """`cca` of every row of `left` with every row of `right`, weighted by `table`.

    Only the pairs that are `present` are kept, unless that is traced.
    """
    rows, columns = np.nonzero(np.ones(table.shape) if is_traced(present) else present)
    if len(rows) < 2:
        rows, columns = np.indices(table.shape).reshape(2, -1)
    sides = {"past": left, "future": right}
    kernels, ridges = one_each("kernel", kernel, [*sides]), one_each("ridge", ridge, [*sides])
    for name, view in sides.items():
        if ridges[name] is None and hasattr(kernels[name], "feature_count"):
            finite = kernels[name].feature_count(view.shape[1]) is not None
            ridges[name] = 0.0 if finite else _EXACT_RIDGE
    return cca(
        left[rows],
        right[columns],
        kernel=list(kernels.values()),
        ridge=list(ridges.values()),
        weights=table[rows, columns],
        **options,
    )


def read_source(source: Any, mask: Any, categorical: bool | None, kernel: Any) -> Any:
    """Return a process as it is, and anything else as a `Series`."""
    if windows.is_process(source, mask, categorical):
        return source
    return as_series(source, mask, categorical, has_kernel=kernel is not None)


def spectra_at(
    source: Any,
    past: int,
    future: int,
    gaps: Sequence[int],
    kernel: Any,
    ridge: Any,
    **options: Any,
) -> list[PastFuture]:
    sizes = require_count("past", past), require_count("future", future)
    gaps = [require_count("gap", gap, 0) for gap in gaps]
    fit = _of_series if isinstance(source, Series) else _of_process
    return fit(source, *sizes, gaps, kernel, ridge, options)


def _of_process(
    process: Any, past: int, future: int, gaps: list[int], kernel: Any, ridge: Any, options: dict
) -> list[PastFuture]:
    tables = [windows.joint_table(process, past, gap, future) for gap in gaps]
    if kernel is None:
        kernel = [windows.exact_kernel(process.symbols, length) for length in (past, future)]
    pasts, futures = (all_words(process.symbols, length) for length in (past, future))
    present = sum(tables) > 0  # the same rows at every gap, which then share one compilation
    return [
        PastFuture(
            weighted_pair(pasts, futures, table, present, kernel, ridge, **options),
            pasts=pasts,
            weights=table.sum(1),
            mutual_information=_mutual_information(table),
        )
        for table in tables
    ]


def _of_series(
    series: Series, past: int, future: int, gaps: list[int], kernel: Any, ridge: Any, options: dict
) -> list[PastFuture]:
    if kernel is None:
        kernel = [series.default_kernel(length) for length in (past, future)]
    span = past + max(gaps) + future
    starts, sequences = series.starts(span)
    names, sequences = np.unique(sequences, return_inverse=True)
    if len(names) >= FEWEST_GROUPS:
        fitted, tested = starts[sequences % 2 == 0], starts[sequences % 2 == 1]
        groups = sequences[sequences % 2 == 1]
    else:
        half = (len(starts) - span) // 2
        fitted, tested, groups = starts[:half], starts[-half:], None  # no step is in both

    def pairs(starts: np.ndarray, gap: int) -> tuple[Any, Any]:
        return series.windows(starts, past), series.windows(starts + past + gap, future)

    pasts, spectra = series.windows(starts, past), []
    alphabet = None if series.alphabet is None else tuple(series.alphabet.tolist())
    for gap in gaps:
        pair = cca(*pairs(fitted, gap), kernel=kernel, ridge=ridge, **options)
        given = {"groups": groups, "shifts": groups is None, "key": options["key"]}
        found = evaluate(pair, *pairs(tested, gap), **given)
        held_out, p_values = found.correlations, found.p_values
        spectra.append(PastFuture(pair, pasts, None, held_out, p_values, alphabet=alphabet))
    return spectra


def _mutual_information(table: Any) -> Any:
    xp = namespace(table)
    product = xp.where(table > 0, table.sum(1, keepdims=True) * table.sum(0), 1)
    return (table * xp.log(xp.where(table > 0, table, 1) / product)).sum() / math.log(2)


def _rates(gaps: Array, strengths: Array) -> Array:
    """Fit each mode's decay factor by a line through its log strengths, weighted by precision."""
    weights = strengths**2 * linalg.safe_reciprocal((strengths**2).sum(0))
    offsets = gaps[:, None] - (weights * gaps[:, None]).sum(0)
    logs = jnp.log(linalg.nonzero(strengths))
    slopes = (weights * offsets * logs).sum(0) / linalg.nonzero((weights * offsets**2).sum(0))
    return jnp.where((strengths > 0).sum(0) > 1, jnp.exp(slopes), jnp.nan)

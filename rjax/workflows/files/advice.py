"""Warnings in plain words, each with its remedy."""

from collections.abc import Iterator

import numpy as np

from rjax.calculus.comparison import Comparison
from rjax.kernels.base import BaseKernel
from rjax.kernels.wrappers import Standardized
from rjax.report.content import COARSE
from rjax.routing.results import Routing
from rjax.solvers.interface import PairDiagnostics
from rjax.stats.evaluate import Validation
from rjax.stats.splits import FEWEST_GROUPS

_SAMPLE_ROWS = 8192
_LOW_COVERAGE = 0.5
_POOR_MATCH = 0.5

NO_INTERVALS = {
    "rows": "There are too few independent rows or groups for intervals. Bring more of them.",
    "fit": "No intervals: a fit to half the rows did not converge. Raise --relative-ridge.",
}


def about_view(name: str, view: np.ndarray, kernel: BaseKernel) -> Iterator[str]:
    if (view == view[0]).all():
        yield f"{name} is the same in every row, so it has no modes. Is it the right array?"
        return
    if kernel.compares_labels:
        return
    rows = np.random.default_rng(0).permutation(len(view))[:_SAMPLE_ROWS]
    sample = view[rows].astype(np.float64)
    if sample.min() >= 0 and (sample == sample.round()).all() and len(np.unique(sample)) > 2:
        yield (
            f"{name} holds integers that look like token ids, and this kernel treats nearby ids as "
            "alike. Use embeddings, or give it the delta kernel, as in --kernel delta,rbf,rbf."
        )
    variances = np.sort(sample.var(0))[::-1]
    if isinstance(kernel, Standardized) or len(variances) < 2 or not variances.any():
        return
    shares = np.cumsum(variances) / variances.sum()
    few = np.clip(len(variances) // 8, 1, 10)
    if shares[few - 1] > (0.5 if len(variances) >= 8 else 0.9):
        count = int(np.argmax(shares >= 0.95 * shares[few - 1])) + 1
        yield (
            f"A few coordinates hold most of the variance of {name}: {count} of {len(variances)} "
            f"{'holds' if count == 1 else 'hold'} {shares[count - 1]:.0%}. They drown out the "
            "rest. Use --standardize."
        )


def about_few_groups(count: int) -> str:
    return (
        f"With only {count} {'group' if count == 1 else 'groups'} of rows, the test shifts rows "
        "instead of permuting whole groups, so a mode that only tracks position can look "
        f"significant. Bring {FEWEST_GROUPS} groups or more."
    )


def about_result(validation: Validation) -> Iterator[str]:
    routing = validation.routing
    if not routing.converged:
        remedy = "Set the ridge with --relative-ridge; JAX_ENABLE_X64=1 turns on float64."
        if any(view.drift and view.drift.poor for view in (routing.x, routing.h, routing.y)):
            remedy = "This sample did come from all of it, but missed rare rows: raise --landmarks."
        problems = "; ".join(routing.problems())
        yield f"No convergence, so do not trust these numbers: {problems}. {remedy}"
    if (error := float(routing.approximation_error)) > COARSE:
        yield (
            f"The approximation is coarse: {routing.method} gets {error:.1%} of one view's "
            "variance wrong. The held-out correlations are real, but σ, τ and above all R can "
            "differ from the exact ones. Raise --landmarks, or use --method exact."
        )
    yield from _about_coverage(routing, np.asarray(validation.significant()[1]))
    for side, pair, strengths, testable, significant in zip(
        ("encoder", "decoder"),
        (routing.encoder, routing.decoder),
        map(np.asarray, (routing.sigma, routing.tau)),
        map(np.asarray, (validation.testable_encoder, validation.testable_decoder)),
        validation.significant(),
        strict=True,
    ):
        yield from _about_ties(side, pair)
        if (untestable := np.flatnonzero(~testable & (strengths > 0))).size:
            yield (
                f"Not testable: {side} {_modes(untestable)} cannot be scored on new rows, as with "
                "a delta kernel on inputs that never repeat. Use a kernel that generalises, such "
                "as hamming or rbf."
            )
        elif strengths.any() and not significant.any():
            yield (
                f"No {side} mode holds up on held-out rows. Check that the rows are aligned, or "
                "bring more of them."
            )
        if not strengths.all() and pair.floor > 0.05:
            yield (
                f"At this ridge, rounding hides {side} strengths below {float(pair.floor):.2f}, "
                "and they show as 0. Raise the ridge to see them."
            )


def about_comparison(found: Comparison) -> Iterator[str]:
    if not found.converged:
        yield (
            "No convergence, so do not trust these numbers: a ridge is too small for the dtype. "
            "Set it with --relative-ridge; JAX_ENABLE_X64=1 turns on float64."
        )
    if (error := float(found.approximation_error)) > COARSE:
        yield (
            f"The approximation is coarse: it gets {error:.1%} of one view's variance wrong, so "
            "the figures can differ from the exact ones. Raise --landmarks, or use --method exact."
        )
    if found.splits_tie:
        yield (
            "The last mode kept is tied with the next, so levels 2 and 3 are partly arbitrary. "
            "Raise --k to keep the whole block."
        )
    for side, overlap, strengths in (
        ("input", found.input_overlap, found.sigma),
        ("output", found.output_overlap, found.tau),
    ):
        count = np.count_nonzero(strengths, axis=1).max()
        if count and (share := float(np.sum(np.square(overlap))) / count) < _POOR_MATCH:
            yield (
                f"The two systems share only {share:.0%} of their {side} modes, so entries of R "
                "do not correspond. Raise --k, in case the shared features are further down."
            )


def _about_coverage(routing: Routing, significant: np.ndarray) -> Iterator[str]:
    if not significant.any() or not routing.sigma.any():
        return
    share = float(np.asarray(routing.coverage)[significant].mean())
    if share >= _LOW_COVERAGE:
        return
    encoder, decoder = routing.R.shape
    remedy = f"Raise k for the encoder, as in --k {4 * encoder},{decoder}."
    if not routing.sigma.all():
        remedy = (
            "The encoder has no more modes, so to raise k will not help: try a richer X or kernel."
        )
    yield (
        f"The encoder modes span little of the decoder: {share:.0%} of a significant decoder mode, "
        f"on average. R shows only that part of what reaches Y. {remedy}"
    )


def _about_ties(side: str, pair: PairDiagnostics) -> Iterator[str]:
    blocks = np.asarray(pair.blocks)
    tied = [np.flatnonzero(blocks == first) for first in np.unique(blocks)]
    if listed := [_modes(block) for block in tied if len(block) > 1]:
        lines = "rows" if side == "encoder" else "columns"
        yield (
            f"Ties in the {side}: {'; '.join(listed)}. Tied modes are defined only up to a "
            f"rotation. Read their {lines} of R as a block, or use the principal angles."
        )
    if pair.splits_tie:
        yield (
            f"The last {side} mode is tied with the next, so which of them is shown is arbitrary. "
            "Raise --k to keep the whole block."
        )


def _modes(index: np.ndarray) -> str:
    numbers = index + 1
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"modes {numbers[0]} to {numbers[-1]}"
    return ("mode " if len(numbers) == 1 else "modes ") + " and ".join(map(str, numbers))

"""What a result's reader should know, in plain words, each with its remedy.

A remedy is written once, with `{as the command spells it|as Python does}`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rjax.routing.diagnostics import Traits
from rjax.solvers.interface import PairDiagnostics

COARSE = 0.005  # below this approximation error, σ and τ stayed within 1e-3 of the exact ones
_LOW_COVERAGE, _NOISY = 0.5, 0.1
_FOR_THE_COMMAND = (
    "{ The options are --relative-ridge and --landmarks; JAX_ENABLE_X64=1 turns on float64.|}"
)
ON_SINGLE_MODES = "Ties in", "The last", "Too few backward passes", "Rounding hides"
_RAISE_LANDMARKS = "Raise {--landmarks|m in method=Nystrom(m)}, or use {--method exact|Exact()}."


def spelled(sentences: Iterable[str], *, command: bool = False) -> list[str]:
    """Each sentence once, with its options spelled for the command or for Python."""
    choice = r"\1" if command else r"\2"
    return [re.sub(r"\{([^{|}]*)\|([^{|}]*)\}", choice, each) for each in dict.fromkeys(sentences)]


def about_problems(problems: list[str]) -> Iterator[str]:
    if problems:
        causes = "; ".join(problems)
        yield f"No convergence, so do not trust these numbers: {causes}.{_FOR_THE_COMMAND}"


def about_approximation(error: float, method: Any) -> Iterator[str]:
    if error > COARSE:
        yield (
            f"The approximation is coarse: {method} gets {error:.1%} of one view's variance wrong. "
            "Held-out correlations are real, but the strengths and above all R can differ from "
            f"the exact ones. {_RAISE_LANDMARKS}"
        )


def about_padding(count: Any) -> Iterator[str]:
    if count:
        yield (
            f"{int(count):,} rows were left out as padding: they are one constant or NaN row at "
            "the ends of sequences. To choose the rows yourself, give {--mask|mask=}."
        )


def about_view(name: str, traits: Traits | None) -> Iterator[str]:
    if traits is None:
        return
    if traits.constant:
        yield f"{name} is the same in every row, so it has no modes. Is it the right array?"
        return
    if traits.unmasked:
        yield (
            f"{name} holds masked logits, which would drown out the rest, so they were raised to "
            "its lowest real entry. Probabilities need no such step."
        )
    if traits.like_ids:
        yield (
            f"{name} holds integers that look like token ids, and this kernel treats nearby ids as "
            "alike. Use embeddings, or give it the delta kernel, as in "
            "{--kernel delta,rbf,rbf|kernel=(Delta(), RBF(), RBF())}."
        )
    if count := int(traits.loud_columns):
        yield (
            f"A few coordinates hold most of the variance of {name}: {count} of {traits.width} "
            f"{'holds' if count == 1 else 'hold'} {float(traits.loud_share):.0%}. Such "
            "columns drown out the rest. Use {--standardize|Standardized(kernel)}."
        )


def about_pair(side: str, pair: PairDiagnostics, strengths: Any) -> Iterator[str]:
    blocks = np.asarray(pair.blocks)
    tied = [np.flatnonzero(blocks == first) for first in np.unique(blocks)]
    if listed := [_modes(block) for block in tied if len(block) > 1]:
        lines = {"encoder": "their rows of R", "decoder": "their columns of R"}.get(side, "them")
        yield (
            f"Ties in the {side}: {'; '.join(listed)}, counted from 1. Tied modes are defined only "
            f"up to a rotation. Read {lines} as a block."
        )
    if pair.splits_tie:
        yield (
            f"The last {side} mode is tied with the next, so which of them is shown is arbitrary. "
            "Raise {--k|k} to keep the whole block."
        )
    if pair.total is not None:
        if not np.all(np.asarray(strengths)) and pair.floor > 0.05 * strengths[0] > 0:
            yield (
                f"Rounding hides causal strengths below {float(pair.floor):.2g}, and they show as "
                "0. Use float64 to see them."
            )
    elif not np.all(np.asarray(strengths)) and pair.floor > 0.05:
        yield (
            f"At this ridge, rounding hides {side} strengths below {float(pair.floor):.2f}, and "
            "they show as 0. Raise the ridge to see them."
        )


def about_noise(noise: Any, tau: Any) -> Iterator[str]:
    if (
        noise is not None
        and (noisy := np.flatnonzero(np.asarray(noise) > _NOISY * np.asarray(tau))).size
    ):
        yield (
            f"Too few backward passes may account for over {_NOISY:.0%} of τ in decoder "
            f"{_modes(noisy)}, counted from 1. "
            "Raise {--cotangents|cotangents}, or bring more rows."
        )


def about_evidence(side: str, strengths: Any, testable: Any, significant: Any) -> Iterator[str]:
    strengths, testable = np.asarray(strengths), np.asarray(testable)
    if (untestable := np.flatnonzero(~testable & (strengths > 0))).size:
        yield (
            f"Not testable: {side} {_modes(untestable)} cannot be scored on new rows, as with a "
            "delta kernel on inputs that never repeat. Use a kernel that generalises, such as "
            "{hamming or rbf|Hamming() or RBF()}."
        )
    elif strengths.any() and not np.any(np.asarray(significant)):
        yield (
            f"No {side} mode holds up on held-out rows. Check that the rows are aligned, or bring "
            "more of them."
        )


def about_dependence(serial: Any, repeats: Any) -> Iterator[str]:
    if serial:
        yield (
            "Neighbouring rows are alike, or their sequences are too few to swap, so they were "
            "tested by shifts, as a series is. A mode that only tracks position can then look "
            "significant. If you know which rows belong together, give {--groups|groups=}; a group "
            "for each row says that all are independent."
        )
    if repeats:
        yield (
            f"{int(repeats):,} rows repeat earlier ones, and count for no further evidence. If "
            "they are padding, give {--mask|mask=}; if they are independent draws, give each row "
            "its own group in {--groups|groups=}."
        )


def about_coverage(coverage: Any, sigma: Any, significant: Any) -> Iterator[str]:
    coverage, sigma, significant = map(np.asarray, (coverage, sigma, significant))
    if not significant.any() or not sigma.any() or coverage[significant].mean() >= _LOW_COVERAGE:
        return
    more = f"{4 * len(sigma)},{len(coverage)}"
    remedy = f"Raise k for the encoder, as in {{--k {more}|k=({more})}}."
    if not sigma.all():
        remedy = (
            "The encoder has no more modes, so to raise k will not help: try a richer X or kernel."
        )
    yield (
        f"The encoder modes span little of the decoder: {coverage[significant].mean():.0%} of a "
        f"significant decoder mode, on average. R shows only that part of what reaches Y. {remedy}"
    )


def _modes(index: np.ndarray) -> str:
    numbers = index + 1
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"modes {numbers[0]} to {numbers[-1]}"
    return ("mode " if len(numbers) == 1 else "modes ") + " and ".join(map(str, numbers))

"""Claims, and how their figures and verdicts follow from the seeds."""

from typing import Any, NamedTuple

import numpy as np


class Claim(NamedTuple):
    """A row of the findings. `paper` is the figure that the paper gives, if it gives one."""

    text: str
    paper: str
    ours: str
    verdict: str


def claim(text: str, paper: str, ours: str, held: Any) -> Claim:
    """What a paper says. `held` is whether it was so, for each seed."""
    return Claim(text, paper, ours, _verdict(held, "holds", "fails"))


def question(text: str, ours: str, yes: Any) -> Claim:
    """What the papers do not say."""
    return Claim(text, "–", ours, _verdict(yes, "yes", "no"))


def spread(values: Any, digits: int = 2) -> str:
    """The mean over seeds, ± their standard deviation unless it rounds to 0."""
    values = np.ravel(values)
    mean, deviation = values.mean(), values.std(ddof=1) if len(values) > 1 else 0
    return f"{mean:z,.{digits}f}" + f" ± {deviation:,.{digits}f}" * bool(round(deviation, digits))


def at_most(values: Any) -> str:
    """For what should be 0: the worst case, rounded up to one digit."""
    worst = float(np.abs(values).max())
    if not worst:
        return "0"
    unit = 10 ** np.floor(np.log10(worst))
    return f"≤ {np.ceil(worst / unit) * unit:.1g}"


def _verdict(outcomes: Any, true: str, false: str) -> str:
    count, total = np.count_nonzero(outcomes), np.size(outcomes)
    word = true if count >= 0.9 * total else false if count <= total / 2 else "mixed"
    return f"{word} ({count}/{total})" if np.ndim(outcomes) else word

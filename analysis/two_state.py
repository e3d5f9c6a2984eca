"""Example D.7: the past and the future of a bit that flips, seen through noise.

Each quantity is computed exactly from the process. σ₁ is also estimated from a series for each
seed, with the same series shuffled as its control.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, at_most, claim, spread
from analysis.drawing import CONTROL, band, panels
from analysis.study import Progress, Results, Study, stacked
from rjax import mechanics

_LINEAR: dict[str, Any] = {"kernel": rjax.Linear(), "ridge": 0, "k": 2}
_ROUNDING = 1e-3


@dataclasses.dataclass(frozen=True)
class Config:
    flip: float = 0.1
    error: float = 0.1
    windows: tuple[int, ...] = (1, 2, 4, 8)
    lags: tuple[int, ...] = (1, 2, 3, 4, 5, 6)
    steps: int = 100_000
    seeds: tuple[int, ...] = (0, 1, 2)


QUICK = Config(windows=(2,), lags=(1, 2), steps=10_000)


def measure(config: Config, *_: Path | Progress) -> Results:
    if len(set(config.lags)) < 2:
        raise ValueError("a rate of decay needs at least two different lags")
    process = rjax.processes.two_state(config.flip, config.error)
    series = [np.asarray(process.sample(jax.random.key(s), config.steps)) for s in config.seeds]
    shuffled = [
        np.random.default_rng(s).permutation(t) for s, t in zip(config.seeds, series, strict=True)
    ]
    clarity, memory = (1 - 2 * config.error) ** 2, 1 - 2 * config.flip

    def one_window(length: int) -> Results:
        def spectrum(source: Any) -> Any:
            return mechanics.past_future(source, past=length, future=length, **_LINEAR)

        lags = np.arange(length)
        covariance = clarity * memory ** np.abs(lags[:, None] - lags) + (1 - clarity) * np.eye(
            length
        )
        fading = memory**lags
        return {
            "exact": spectrum(process).sigma,
            "closed_form": clarity * memory * fading @ np.linalg.solve(covariance, fading),
            "paper": clarity * memory ** (length - 1),
            "sampled": [spectrum(tokens).held_out[0] for tokens in series],
            "shuffled": [spectrum(tokens).held_out[0] for tokens in shuffled],
            "beliefs": np.sum(process.mixed_states(depth=length).depths == length),
        }

    window = dict.fromkeys(("past", "future"), config.windows[-1] // 2 or 1)
    gaps = [lag - 1 for lag in config.lags]
    slices = (mechanics.two_slice(process, lag=lag, **window, **_LINEAR) for lag in config.lags)
    return {
        "windows": config.windows,
        "lags": config.lags,
        "flip": config.flip,
        "by_window": stacked(map(one_window, config.windows)),
        "decay": mechanics.decay(process, gaps, **window, **_LINEAR).sigma[:, 0],
        "slices": stacked({"R": abs(s.R[0, 0]), "moved": s.transition[0, 1]} for s in slices),
    }


def claims(results: Results) -> list[Claim]:
    found, lags, flip = results["by_window"], results["lags"], results["flip"]
    length, exact, routed = results["windows"][-1], found["exact"], results["slices"]["R"]
    rates = (results["decay"][1:] / results["decay"][:-1]) ** (1 / np.diff(lags))
    return [
        claim(
            "D.7: σ₁ = (1 − 2ε)² (1 − 2p)^(L−1)",
            f"{found['paper'][-1]:.3f} at L = {length}",
            f"{exact[-1, 0]:.4f} exactly; held-out {spread(found['sampled'][-1], 3)}, shuffled "
            f"{spread(found['shuffled'][-1], 3)}",
            np.allclose(exact[:, 0], found["paper"], atol=_ROUNDING),
        ),
        claim(
            "D.7: there is no second mode",
            "σ₂ = 0",
            at_most(exact[:, 1]),
            exact[:, 1].max() < _ROUNDING,
        ),
        claim(
            "D.7: σ₁ decays at the rate 1 − 2p",
            f"{1 - 2 * flip:.3f}",
            spread(rates, 3),
            np.allclose(rates, 1 - 2 * flip, atol=_ROUNDING),
        ),
        claim(
            "D.7: the process has two causal states",
            "2",
            f"{found['beliefs'][-1]} different beliefs after {length} symbols",
            found["beliefs"].max() <= 2,
        ),
        claim(
            "D.7: R between two moments is the transition matrix",
            f"2 × 2, with {1 - flip * lags[0]:.2f} on the diagonal",
            f"centring leaves one number, {routed[0]:.3f}: the matrix's second eigenvalue",
            abs(routed[0] - (1 - flip * lags[0])) < _ROUNDING,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    windows, decay, slices = panels(figure, 1, 3)
    found, lengths, lags = results["by_window"], results["windows"], results["lags"]
    band(windows, lengths, found["sampled"].T, "held-out, from series")
    band(windows, lengths, found["shuffled"].T, "series shuffled", **CONTROL)
    windows.plot(lengths, found["closed_form"], "ko", fillstyle="none", label="closed form")
    windows.plot(lengths, found["paper"], "k:", label="the report's formula")
    windows.set(title="σ₁ against the window", xlabel="L")
    decay.plot(lags, results["decay"], "o", label="exact")
    line = results["decay"][0] * (1 - 2 * results["flip"]) ** (lags - lags[0])
    decay.plot(lags, line, "k:", label="the report's rate")
    decay.set(title="σ₁ against the lag", xlabel="lag", ylim=0)
    slices.plot(lags, results["slices"]["R"], "o-", label="R")
    slices.plot(lags, results["slices"]["moved"], "o-", label="chance of the other state")
    slices.plot(lags, results["flip"] * lags, "k:", label="the report's, to first order")
    slices.set(title="Between two moments", xlabel="lag", ylim=0)
    windows.legend(loc=(0.03, 0.1))
    decay.legend()
    slices.legend()


STUDY = Study("two_state", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()

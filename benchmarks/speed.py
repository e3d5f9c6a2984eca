"""rjax beside its peers, in one run: python -m benchmarks.speed"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import rjax
from benchmarks import peers
from benchmarks.timing import describe_machine, seconds
from tests import reference, systems

K, RIDGE, WIDTHS, LANDMARKS = 16, 1e-3, (8, 256, 8), 512
ROUNDS = 3


def compare(
    title: str,
    rows: int,
    method: rjax.Exact | rjax.Nystrom,
    peer: Callable[..., peers.Spectra],
    tolerance: float,
) -> None:
    views = systems.network(rows, WIDTHS)
    bandwidths = [float(reference.median(view[:1000])) for view in views]
    route = functools.partial(rjax.route, k=K, ridge=RIDGE, method=method)
    kernels = [rjax.RBF(bandwidth) for bandwidth in bandwidths]

    def loss(*views: jax.Array) -> jax.Array:
        r = route(*views, kernel=kernels)
        return r.sigma.sum() + r.tau.sum() + (r.R**2).sum()

    value, with_gradient = jax.jit(loss), jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    fit_peer = functools.partial(peer, views, bandwidths, K, RIDGE)
    jobs: dict[str, Callable[[], Any]] = {
        "rjax.route": lambda: route(*views, kernel=kernels),
        "rjax.route, finding its own bandwidths": lambda: route(*views),
        "loss": lambda: value(*views),
        "loss and gradient": lambda: with_gradient(*views),
    }
    first = {}
    for name, job in jobs.items():
        jax.clear_caches()
        first[name] = seconds(job)
    r = jobs["rjax.route"]()
    difference = np.abs(np.array([r.sigma, r.tau]) - fit_peer()()).max()
    if not (r.converged and difference < tolerance):
        raise SystemExit(f"{title}: rjax and the peer differ by {difference:.1e}")

    jobs["peer"] = fit_peer
    for name in first:
        seconds(jobs[name])  # compiles again what clearing the caches dropped
    # Taking turns spreads the machine's slow spells over all the jobs.
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    typical = {name: statistics.median(r[name] for r in rounds) for name in jobs}

    print(f"\n{title}; σ and τ agree to {difference:.0e}")
    for name, median in typical.items():
        times = [r[name] for r in rounds]
        line = f"  {name:40}{median:7.2f} s  ({min(times):.2f} to {max(times):.2f})"
        if name in first:
            line += f"  compile {first[name] - median:4.1f} s"
        if name.startswith("rjax"):
            line += f"  {typical['peer'] / median:.1f}x the peer's speed"
        if name == "loss and gradient":
            line += f"  {median / typical['loss']:.1f}x the loss"
        print(line)


def main() -> None:
    describe_machine("jax", "deeptime", "scikit-learn", "cca-zoo")
    compare("Exact, N=2,000, against deeptime", 2000, rjax.Exact(), peers.deeptime_exact, 1e-4)
    compare(
        f"Nyström, m={LANDMARKS}, N=100,000, against scikit-learn and cca-zoo",
        100_000,
        rjax.Nystrom(LANDMARKS),
        functools.partial(peers.sklearn_nystrom, landmarks=LANDMARKS),
        tolerance=5e-3,  # the two draw different landmarks
    )


if __name__ == "__main__":
    main()

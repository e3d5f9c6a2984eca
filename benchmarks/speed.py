"""rjax beside its peers, in one run: python -m benchmarks.speed [ROW ...]"""

import functools
import itertools
import resource
import subprocess
import sys

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import rjax
from benchmarks import peers, stream
from benchmarks.job import (
    PEER_LANDMARKS,
    RIDGE,
    WIDTHS,
    K,
    Network,
    network,
    require_agreement,
    spectra,
)
from benchmarks.timing import describe_machine, race, seconds
from tests import systems

SUBSAMPLE, SEEDS = 4000, range(4)
METHODS = {
    "default": None,
    "fewer": rjax.Nystrom((128, 384, 128)),
    "as the peer": rjax.Nystrom(PEER_LANDMARKS),
}


def exact() -> None:
    job = network(2000)
    peer = functools.partial(peers.deeptime_exact, *job, K, RIDGE)

    @jax.jit
    def lean(views: tuple) -> tuple:
        r = job._replace(views=views).route()
        return r.sigma, r.R, r.tau, r.converged

    jobs = {"rjax": job.route, "rjax, own bandwidths": lambda: job.route(kernel=rjax.RBF())}
    jobs["rjax, jit, no diagnostics"] = lambda: lean(job.views)
    whole = jax.jit(lambda views: job._replace(views=views).route())
    jobs["rjax, jit"] = lambda: whole(job.views)
    times = race("Exact, N=2,000, against deeptime", jobs | {"peer": peer}, rounds=3)
    for name in jobs:
        print(f"  {name}: {times['peer'].median / times[name].median:.1f}x the peer's speed")
    require_agreement(spectra(job.route()), peer()(), 1e-4)


def more_rows() -> None:
    sizes = {f"N={rows:,}": network(rows) for rows in (2000, 6000)}
    jobs = {name: functools.partial(job.route, method=rjax.Exact()) for name, job in sizes.items()}
    few, many = race("Exact, on three times the rows", jobs, rounds=3).values()
    print(f"  {many.median / few.median:.1f}x the time")


def large() -> None:
    """The peak is the process's, so this row runs first."""
    job = network(30_000)
    took = seconds(lambda: spectra(job.route(method=rjax.Exact())))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"\nExact, N=30,000: {took:.0f} s, and {peak / 1e9:.2f} GB for the whole process")


def nystrom() -> None:
    job = network(100_000)
    small = job.first(SUBSAMPLE)
    truth = spectra(small.route(method=rjax.Exact()))
    fit_peer = functools.partial(peers.sklearn_nystrom, k=K, ridge=RIDGE, landmarks=PEER_LANDMARKS)
    peer_error = np.mean([np.abs(fit_peer(*small, seed=s)() - truth).max() for s in SEEDS])
    jobs = {name: functools.partial(job.route, method=method) for name, method in METHODS.items()}
    title = "Nyström, N=100,000, against scikit-learn and cca-zoo"
    times = race(title, jobs | {"peer": lambda: fit_peer(*job)})
    print(f"  the peer's error is {peer_error:.1e}")
    for name in METHODS:
        result = jobs[name]()
        fits = [small.route(method=result.method, key=jax.random.key(s)) for s in SEEDS]
        error = np.mean([np.abs(spectra(fit) - truth).max() for fit in fits])
        print(
            f"  {result.method}: {times['peer'].median / times[name].median:.1f}x the peer's "
            f"speed, {error / peer_error:.2f}x its error"
        )
    require_agreement(spectra(job.route()), fit_peer(*job)(), 2 * float(peer_error))


def linear() -> None:
    views = systems.network(200_000, (768,) * 3)
    route = functools.partial(rjax.route, *views, k=K, ridge=RIDGE, kernel=rjax.Linear())
    peer = functools.partial(peers.numpy_linear, views, K, RIDGE)
    times = race("Linear, N=200,000, widths 768, against NumPy", {"rjax": route, "peer": peer})
    print(f"  {times['peer'].median / times['rjax'].median:.2f}x the peer's speed")
    require_agreement(spectra(route()), peer()(), 1e-4)


def ridges() -> None:
    job = network(100_000)
    (x, h, y), grid = job.views, np.logspace(-4, -1, 16)
    method = job.route().method  # left to itself, a sweep takes what its smallest ridge needs
    options = {"ridges": grid, "k": K, "kernel": job.kernels, "method": method}
    sweep = functools.partial(rjax.sweep, x, [h], y, **options)
    times = race("16 ridges, Nyström, N=100,000", {"sweep": sweep, "one fit": job.route})
    print(f"  {times['sweep'].median / times['one fit'].median:.2f}x one fit")
    singles = np.stack([spectra(job.route(ridge=float(r), method=method)) for r in grid], 1)
    require_agreement(spectra(sweep())[:, 0, 0], singles, 1e-4)


def layers() -> None:
    x, _, y = network(1000).views
    rng, scales = np.random.default_rng(1), [0.5, 1.0, 2.0, 4.0]
    ridges = [RIDGE * factor for factor in (1, 3, 10, 30)]
    hs = [systems.network(1000, (8, 256, 8))[1]]
    while len(hs) < 12:
        hs.append(
            hs[-1] + np.tanh(hs[-1] @ rng.normal(size=(256, 256)).astype(np.float32) / 16) / 2
        )

    def sweep() -> rjax.Sweep:
        return rjax.sweep(x, hs, y, scales=scales, ridges=ridges, k=K)

    def calls() -> list[rjax.Summary]:
        kernels = [(rjax.RBF(), rjax.RBF(scale=scale), rjax.RBF()) for scale in scales]
        cells = itertools.product(hs, kernels, ridges)
        return [rjax.route(x, h, y, k=K, ridge=r, kernel=each).summary for h, each, r in cells]

    found = {}
    jobs = {job.__name__: lambda job=job: found.update({job: job()}) for job in (sweep, calls)}
    times = race("12 layers × 4 bandwidths × 4 ridges, exact, N=1,000", jobs, rounds=1)
    print(f"  {times['calls'].median / times['sweep'].median:.2f}x the speed of 192 calls")
    singles = np.stack([spectra(result) for result in found[calls]], 1)
    require_agreement(spectra(found[sweep]).reshape(singles.shape), singles, 1e-4)


def gradients() -> None:
    for rows in (2000, 8192, 100_000):
        job = network(rows)

        def loss(views: tuple, job: Network = job) -> jax.Array:
            r = job._replace(views=views).route()
            return r.sigma.sum() + r.tau.sum() + (r.R**2).sum()

        programs = {"loss": jax.jit(loss), "loss and gradient": jax.jit(jax.value_and_grad(loss))}
        jobs = {name: functools.partial(each, job.views) for name, each in programs.items()}
        race(f"Σσ + Στ + ΣR² by the default method, N={rows:,}", jobs, rounds=3)


def busy() -> None:
    x, h, y = systems.network(300, WIDTHS)

    @jax.jit
    @jax.grad
    def step(h: jax.Array) -> jax.Array:
        r = rjax.route(x, h, y)
        return r.sigma.sum() + r.tau.sum() + (r.R**2).sum()

    def steps(threads: int | None = None) -> None:
        with threadpool_limits(threads, "blas"):
            for _ in range(5):
                step(h).block_until_ready()

    steps()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        jobs = {"as it comes": steps, "one BLAS thread": lambda: steps(1)}
        times = race("Five gradient steps on 300 rows, beside two busy processes", jobs, rounds=7)
    finally:
        for other in others:
            other.kill()
            other.wait()
    print(f"  {times['as it comes'].median / times['one BLAS thread'].median:.2f}x the time")


ROWS = {
    row.__name__: row
    for row in (large, exact, more_rows, nystrom, linear, ridges, layers, gradients, busy)
} | {"stream": stream.report}


def main() -> None:
    if not set(sys.argv[1:]) <= ROWS.keys():
        raise SystemExit(f"the rows are {', '.join(ROWS)}")
    describe_machine("jax", "numpy", "deeptime", "scikit-learn", "cca-zoo")
    for name in sys.argv[1:] or ROWS:
        ROWS[name]()


if __name__ == "__main__":
    main()

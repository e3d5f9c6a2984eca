"""The time to a first result, in fresh processes with no compile cache.

python -m benchmarks.first_call
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import rjax
from benchmarks.job import RIDGE, WIDTHS, K
from benchmarks.timing import describe_machine, seconds
from tests import systems
from tests.compare import compilations

ROUNDS = 5


@jax.jit
def textbook(*views: jax.Array) -> tuple[jax.Array, ...]:
    """The unit: three `eigh` and two `svd`, at a given bandwidth, with no checks or diagnostics."""

    def whitened(rows: jax.Array) -> jax.Array:
        norms = jnp.sum(rows**2, 1)
        gram = jnp.exp((2 * rows @ rows.T - norms - norms[:, None]) / (2 * rows.shape[1]))
        values, vectors = jnp.linalg.eigh(gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean())
        values = jnp.maximum(values, 0)
        return vectors * jnp.sqrt(values / (values + len(rows) * RIDGE))

    x, h, y = map(whitened, views)
    (_, sigma, w), (_, tau, w_tilde) = (jnp.linalg.svd(outer.T @ h) for outer in (x, y))
    return sigma[:K], w[:K] @ w_tilde[:K].T, tau[:K]


def loss(h: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return rjax.route(x, h, y).tau.sum()


JOBS: dict[str, tuple[Callable[..., Any], int]] = {
    "the unit, 500 rows": (textbook, 500),
    "route, 500 rows": (rjax.route, 500),
    "validate, 1,200 rows": (rjax.validate, 1200),
    "route, 20,000 rows": (rjax.route, 20_000),
    "jit(route), 500 rows": (jax.jit(rjax.route), 500),
    "jit(route), 2,000 rows": (jax.jit(rjax.route), 2000),
    "jit(grad), 500 rows": (lambda x, h, y: jax.jit(jax.grad(loss))(h, x, y), 500),
}


def in_a_fresh_process(name: str) -> float:
    command = [sys.executable, "-m", "benchmarks.first_call", name]
    settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return float(subprocess.run(command, env=settings, capture_output=True, check=True).stdout)


def many_lengths() -> None:
    views, lengths = systems.network(620, WIDTHS), range(300, 620, 7)[:45]
    with compilations() as compiled:
        total = seconds(lambda: [rjax.route(*(view[:n] for view in views)).R for n in lengths])
    print(f"route on {len(lengths)} lengths: {len(compiled)} compilations, {total:.1f} s in all")


def main() -> None:
    if sys.argv[1:]:
        job, rows = JOBS[sys.argv[1]]
        views = systems.network(rows, WIDTHS)
        jax.devices()  # starting the backend is no part of any job
        return print(seconds(lambda: job(*views)))
    describe_machine("jax", "numpy", "scipy")
    turns = [{name: in_a_fresh_process(name) for name in JOBS} for _ in range(ROUNDS)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in JOBS}
    for name, median in times.items():
        print(f"{name:24}{median:6.2f} s {median / next(iter(times.values())):6.1f} units")
    many_lengths()


if __name__ == "__main__":
    main()

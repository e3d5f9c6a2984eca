"""What a causal routing costs beside an observed one: python -m benchmarks.causal"""

import functools
import statistics
import subprocess
import sys
from typing import Any

import jax
import numpy as np

import rjax
from benchmarks.timing import describe_machine, race, seconds
from tests import systems

# Rows, the widths of X, H and Y, and the options.
JOBS: dict[str, tuple[int, tuple[int, ...], dict[str, Any]]] = {
    "exact, 500 rows": (500, (8, 256, 8), {}),
    "exact, 2,000 rows": (2000, (8, 256, 8), {}),
    "exact, 1,000 rows of width 2,048": (1000, (8, 2048, 8), {}),
    "Nyström, 50,000 rows": (50_000, (8, 256, 8), {}),
    "linear, 20,000 rows, widths 768": (20_000, (768,) * 3, {"kernel": rjax.Linear()}),
    "linear, 20,000 rows, H alone of width 768": (20_000, (8, 768, 8), {"kernel": rjax.Linear()}),
}


def calls(name: str, compiled: bool = False) -> dict[str, Any]:
    """The gradients are given, so that the model's own passes are in neither time."""
    rows, widths, options = JOBS[name]
    x, h, y = systems.network(rows, widths)
    gradients = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    gradients = (1 - h**2) * (
        gradients @ np.float32(np.random.default_rng(1).normal(size=widths[:0:-1]))
    )
    functions = {
        "route": (lambda x, h, y: rjax.route(x, h, y, **options).summary, y),
        "causal.route": (
            lambda x, h, g: rjax.causal.route(x, h, gradients=g, **options).summary,
            gradients,
        ),
    }
    return {
        own: functools.partial(jax.jit(function) if compiled else function, x, h, third)
        for own, (function, third) in functions.items()
    }


def first_call(name: str, function: str, how: str) -> float:
    """The median of three fresh processes."""
    command = [sys.executable, "-m", "benchmarks.causal", name, function, how]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main() -> None:
    describe_machine("jax", "numpy")
    for name in JOBS:
        times = race(name, calls(name))
        print(f"  {times['causal.route'].median / times['route'].median:.2f}x the time of route")
    for how in ("eager", "jit"):
        name = next(iter(JOBS))
        plain, causal = (first_call(name, function, how) for function in ("route", "causal.route"))
        print(f"first call, {how}, {name}: {causal:.2f} s, {causal / plain:.2f}x that of route")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        jax.numpy.zeros(1).block_until_ready()  # the backend starts in neither time
        print(seconds(calls(sys.argv[1], sys.argv[3] == "jit")[sys.argv[2]]))
    else:
        main()

"""The default method beside the exact one, a row past its limit: python -m benchmarks.landmarks"""

import time
from typing import Any

import numpy as np

import rjax
from benchmarks.timing import describe_machine
from rjax.routing.options import QUICK_ROWS
from tests import systems

ROWS, K = QUICK_ROWS + 1, 4


def cases() -> dict[str, tuple[Any, ...]]:
    """Two views and their kernels. In the first three, four columns or a code are shared."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, ROWS, 768)).astype(np.float32)
    b[:, :4] = a[:, :4] + 0.3 * b[:, :4]
    classes = rng.integers(3000, size=ROWS)
    return {
        "768 Gaussian columns": (a, b, rjax.RBF()),
        "6 lognormal columns": (np.exp(1.5 * a[:, :6]), np.exp(1.5 * b[:, :6]), rjax.RBF()),
        "3,000 classes": (classes, a[classes, :4] + 0.7 * b[:, 4:8], (rjax.Delta(), rjax.RBF())),
        "a tanh layer of 256": (*systems.network(ROWS, (8, 256, 8))[:2], rjax.RBF()),
    }


def main() -> None:
    describe_machine("jax")
    for name, (a, b, kernel) in cases().items():
        start = time.perf_counter()
        found = rjax.cca(a, b, k=K, kernel=kernel)
        middle = time.perf_counter()
        exact = rjax.cca(a, b, k=K, kernel=kernel, method=rjax.Exact())
        error = np.abs(found.correlations - exact.correlations).max()
        print(
            f"{name}: {found.method} in {middle - start:.1f} s, off by {error:.3f}; exact takes "
            f"{time.perf_counter() - middle:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()

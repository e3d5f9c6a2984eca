"""Float32 against a dense float64 reference: python -m benchmarks.accuracy"""

import itertools
import warnings

import numpy as np

import rjax
from tests import reference, systems

SHAPES = [
    (60, (1, 3, 1)),
    (200, (3, 6, 2)),
    (600, (1, 3, 1)),
    (600, (8, 256, 8)),
    (400, (768,) * 3),
]
KERNELS = [(rjax.RBF(), reference.rbf), (rjax.Linear(), reference.linear)]
K, SEEDS = 12, 5


def errors(rho: float) -> np.ndarray:
    """For each case: the worst error in σ and τ, the worst in R, and whether it converged."""
    found = []
    cases = itertools.product(SHAPES, KERNELS, (0.0, 0.3), range(SEEDS))
    for (rows, widths), (kernel, dense), noise, seed in cases:
        views = systems.network(rows, widths, seed, noise)
        r = rjax.route(*views, k=K, kernel=kernel, ridge=rjax.Relative(rho))
        expected = reference.route(*views, k=K, kernel=dense, rho=rho)
        live = np.array([r.sigma > 0, r.tau > 0])
        strengths = np.abs([r.sigma - expected.sigma, r.tau - expected.tau]) * live
        entries = np.abs(r.R - expected.R) * expected.separated * np.outer(*live)
        found.append((strengths.max(), entries.max(), r.converged))
    return np.array(found)


def main() -> None:
    warnings.simplefilter("ignore", rjax.ConvergenceWarning)
    print("relative ridge, worst error in σ and τ, worst in separated entries of R, converged")
    for rho in (1.0, 1e-2, 1e-3, 1e-4, 1e-5):
        strengths, entries, converged = errors(rho).T
        tally = f"{converged.sum():.0f} of {len(converged)}"
        print(f"{rho:8.0e} {strengths.max():9.1e} {entries.max():9.1e}   {tally}")


if __name__ == "__main__":
    main()

"""Float32 against a dense float64 reference: python -m benchmarks.accuracy"""

import itertools
import warnings

import numpy as np

import rjax
from tests import reference, systems

RBF, LINEAR = (rjax.RBF(), reference.rbf), (rjax.Linear(), reference.linear)
FEW = [(60, (1, 3, 1)), (200, (3, 6, 2)), (600, (1, 3, 1)), (600, (8, 256, 8)), (300, (768,) * 3)]
MANY = [(1000, widths) for widths in ((1, 3, 1), (3, 6, 2), (8, 256, 8), (768,) * 3)]
GROUPS = {"60 to 600 rows": (FEW, [RBF, LINEAR]), "1,000 rows": (MANY, [RBF])}
K, SEEDS = 12, 5


def errors(rho: float, shapes: list, kernels: list) -> np.ndarray:
    """For each case: the worst error in σ and τ, the worst in |R|, equal signs, convergence."""
    found = []
    cases = itertools.product(shapes, kernels, (0.0, 0.3), range(SEEDS))
    for (rows, widths), (kernel, dense), noise, seed in cases:
        views = systems.network(rows, widths, seed, noise)
        r = rjax.route(*views, k=K, kernel=kernel, ridge=rjax.Relative(rho))
        expected = reference.route(*views, k=K, kernel=dense, rho=rho)
        live = np.array([r.sigma > 0, r.tau > 0])
        strengths = np.abs([r.sigma - expected.sigma, r.tau - expected.tau]) * live
        compared = expected.separated * np.outer(*live)
        entries = np.abs(np.abs(r.R) - np.abs(expected.R)) * compared
        same_signs = (np.abs(r.R - expected.R) * compared).max() < 1e-2
        found.append((strengths.max(), entries.max(), same_signs, r.converged))
    return np.array(found)


def main() -> None:
    warnings.simplefilter("ignore", rjax.ConvergenceWarning)
    print("relative ridge, worst error in σ and τ, in separated |R|, same signs, converged")
    for name, rho in itertools.product(GROUPS, (1.0, 1e-2, 1e-3, 1e-4, 1e-5)):
        strengths, entries, signs, converged = errors(rho, *GROUPS[name]).T
        tally = f"{signs.sum():.0f} and {converged.sum():.0f} of {len(converged)}"
        print(f"{name:16}{rho:8.0e} {strengths.max():9.1e} {entries.max():9.1e}   {tally}")


if __name__ == "__main__":
    main()

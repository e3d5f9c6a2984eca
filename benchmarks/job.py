"""The job that the routing benchmarks share: a random tanh network, under RBF kernels."""

from typing import Any, NamedTuple

import jax
import numpy as np

import rjax
from benchmarks.timing import product_operations
from tests import reference, systems

K, RIDGE, WIDTHS, PEER_LANDMARKS = 16, 1e-3, (8, 256, 8), 512


class Network(NamedTuple):
    views: tuple[Any, ...]
    bandwidths: list[float]

    @property
    def kernels(self) -> list[rjax.RBF]:
        return [rjax.RBF(bandwidth) for bandwidth in self.bandwidths]

    def first(self, rows: int) -> "Network":
        return self._replace(views=tuple(view[:rows] for view in self.views))

    def route(self, **options: Any) -> rjax.Routing:
        return rjax.route(*self.views, **{"k": K, "ridge": RIDGE, "kernel": self.kernels} | options)

    def operations(self, **options: Any) -> int:
        traced = jax.make_jaxpr(lambda views: self._replace(views=views).route(**options))
        return product_operations(traced(self.views).jaxpr)


def network(rows: int) -> Network:
    views = systems.network(rows, WIDTHS)
    return Network(views, [float(reference.median(view[:1000])) for view in views])


def spectra(result: rjax.Summary) -> np.ndarray:
    if not np.all(result.converged):
        raise SystemExit("; ".join(result.problems()))
    return np.array([result.sigma, result.tau])


def require_agreement(first: np.ndarray, second: np.ndarray, tolerance: float) -> None:
    difference = np.abs(first - second).max()
    if not difference < tolerance:
        raise SystemExit(f"σ and τ differ by {difference:.1e}")
    print(f"  σ and τ agree to {difference:.0e}", flush=True)

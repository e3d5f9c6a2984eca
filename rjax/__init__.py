"""Kernel CCA in JAX: how a computation X → H → Y routes information through its hidden state."""

import importlib
from typing import TYPE_CHECKING, Any

from rjax import mechanics, processes, stats
from rjax.io.store import load, save
from rjax.kernels.custom import Kernel
from rjax.kernels.dot import Linear, Polynomial
from rjax.kernels.fitted import FittedKernel
from rjax.kernels.labels import Delta, Hamming
from rjax.kernels.radial import RBF, Matern
from rjax.kernels.rescaled import Standardized, Whitened
from rjax.report.plot import plot
from rjax.routing.diagnostics import ConvergenceWarning
from rjax.routing.grams import center, fit_kernel, gram, route_grams
from rjax.routing.methods import Exact, Fourier, Nystrom
from rjax.routing.observe import observe
from rjax.routing.results import CCA, Routing, Summary
from rjax.routing.route import cca, route
from rjax.routing.whitened import WhitenedView, cross_covariance, whiten
from rjax.solvers.ridge import Relative
from rjax.stats.evaluate import Evaluation, evaluate
from rjax.stats.validate import Validation, validate

if TYPE_CHECKING:
    from rjax import models

__all__ = [
    "CCA",
    "RBF",
    "ConvergenceWarning",
    "Delta",
    "Evaluation",
    "Exact",
    "FittedKernel",
    "Fourier",
    "Hamming",
    "Kernel",
    "Linear",
    "Matern",
    "Nystrom",
    "Polynomial",
    "Relative",
    "Routing",
    "Standardized",
    "Summary",
    "Validation",
    "Whitened",
    "WhitenedView",
    "cca",
    "center",
    "cross_covariance",
    "evaluate",
    "fit_kernel",
    "gram",
    "load",
    "mechanics",
    "models",
    "observe",
    "plot",
    "processes",
    "route",
    "route_grams",
    "save",
    "stats",
    "validate",
    "whiten",
]


def __getattr__(name: str) -> Any:
    """Flax takes a second to load, so `models` waits until it is used."""
    if name == "models":
        return importlib.import_module("rjax.models")
    raise AttributeError(f"module 'rjax' has no attribute {name!r}")

"""Kernel CCA in JAX: how a computation X → H → Y routes information through its hidden state."""

import importlib
from typing import TYPE_CHECKING, Any

from rjax import calculus, causal, mechanics, processes, stats, stream
from rjax.calculus.bypass import bypass
from rjax.calculus.comparison import compare
from rjax.io.store import load, save
from rjax.kernels.custom import Kernel
from rjax.kernels.dot import Linear, Polynomial
from rjax.kernels.labels import Delta, Hamming
from rjax.kernels.radial import RBF, Matern
from rjax.kernels.wrappers import FittedKernel, Standardized, Whitened
from rjax.report.plot import plot
from rjax.routing.definition import cca, route
from rjax.routing.diagnostics import ConvergenceWarning
from rjax.routing.grams import center, fit_kernel, gram, route_grams
from rjax.routing.observe import observe
from rjax.routing.options import Exact, Fourier, Nystrom
from rjax.routing.results import CCA, Routing, Summary
from rjax.routing.whitened import WhitenedView, cross_covariance, whiten
from rjax.solvers.interface import Relative
from rjax.stats.evaluate import evaluate, validate
from rjax.stats.evidence import Evaluation, Validation
from rjax.stats.sweep import Sweep, sweep
from rjax.workflows.route_stream import route_stream
from rjax.workflows.tracing.circuit import circuit
from rjax.workflows.tracing.contrast import contrast
from rjax.workflows.tracing.trace import trace

if TYPE_CHECKING:
    from rjax import models
    from rjax.workflows.networks.model_batches import model_batches
    from rjax.workflows.networks.modular_addition import ModularAddition
    from rjax.workflows.networks.next_token import train_on_process
    from rjax.workflows.networks.probe_model import probe_model
    from rjax.workflows.networks.route_model import model_views, route_model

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
    "ModularAddition",
    "Nystrom",
    "Polynomial",
    "Relative",
    "Routing",
    "Standardized",
    "Summary",
    "Sweep",
    "Validation",
    "Whitened",
    "WhitenedView",
    "bypass",
    "calculus",
    "causal",
    "cca",
    "center",
    "circuit",
    "compare",
    "contrast",
    "cross_covariance",
    "evaluate",
    "fit_kernel",
    "gram",
    "load",
    "mechanics",
    "model_batches",
    "model_views",
    "models",
    "observe",
    "plot",
    "probe_model",
    "processes",
    "route",
    "route_grams",
    "route_model",
    "route_stream",
    "save",
    "stats",
    "stream",
    "sweep",
    "trace",
    "train_on_process",
    "validate",
    "whiten",
]


# Flax takes a second to load, so these wait until they are used.
_WORKFLOWS = {
    "ModularAddition": "modular_addition",
    "model_batches": "model_batches",
    "model_views": "route_model",
    "probe_model": "probe_model",
    "route_model": "route_model",
    "train_on_process": "next_token",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module("rjax.models")
    if name in _WORKFLOWS:
        return getattr(importlib.import_module(f"rjax.workflows.networks.{_WORKFLOWS[name]}"), name)
    raise AttributeError(f"module 'rjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

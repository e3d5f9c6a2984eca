"""Held-out evidence: for modes and for what activations hold, and how sure it is."""

from rjax.stats.bounds import Bounds, perturbation_bounds
from rjax.stats.controls import Probes, probe
from rjax.stats.fourier import CosineFit, Polygons, cosine_fit, frequency_blocks, polygon_probe
from rjax.stats.intervals import Intervals, intervals
from rjax.stats.principal import PCA, pca
from rjax.stats.regression import LinearProbe, linear_probe
from rjax.stats.selection import Selection, cross_validate

__all__ = [
    "PCA",
    "Bounds",
    "CosineFit",
    "Intervals",
    "LinearProbe",
    "Polygons",
    "Probes",
    "Selection",
    "cosine_fit",
    "cross_validate",
    "frequency_blocks",
    "intervals",
    "linear_probe",
    "pca",
    "perturbation_bounds",
    "polygon_probe",
    "probe",
]

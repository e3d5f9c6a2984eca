"""Held-out evidence: for modes, and for what activations hold."""

from rjax.stats.controls import Probes, probe
from rjax.stats.fourier import CosineFit, Polygons, cosine_fit, frequency_blocks, polygon_probe
from rjax.stats.principal import PCA, pca
from rjax.stats.regression import LinearProbe, linear_probe

__all__ = [
    "PCA",
    "CosineFit",
    "LinearProbe",
    "Polygons",
    "Probes",
    "cosine_fit",
    "frequency_blocks",
    "linear_probe",
    "pca",
    "polygon_probe",
    "probe",
]

"""Held-out evidence: for modes and for what activations hold, and how sure it is."""

from rjax.stats.bounds import perturbation_bounds
from rjax.stats.controls import probe
from rjax.stats.fourier import cosine_fit, frequency_blocks, polygon_probe
from rjax.stats.intervals import intervals
from rjax.stats.principal import pca
from rjax.stats.regression import linear_probe
from rjax.stats.selection import cross_validate

__all__ = [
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

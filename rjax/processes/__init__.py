"""Processes that generate sequences: HMMs, generalised HMMs and energy-based HMMs."""

from rjax.processes.base import Process
from rjax.processes.catalog import bloch_walk, even, golden_mean, mess3, rrxor, sns, two_state, z1r
from rjax.processes.ehmm import EHMM
from rjax.processes.ghmm import GHMM
from rjax.processes.hmm import HMM
from rjax.processes.modular import rrmod, srrmod
from rjax.processes.random import random_ehmm, random_hmm
from rjax.processes.spectral import Hankel

__all__ = [
    "EHMM",
    "GHMM",
    "HMM",
    "Hankel",
    "Process",
    "bloch_walk",
    "even",
    "golden_mean",
    "mess3",
    "random_ehmm",
    "random_hmm",
    "rrmod",
    "rrxor",
    "sns",
    "srrmod",
    "two_state",
    "z1r",
]

"""Computational mechanics through kernel CCA: what the past of a series shares with its future."""

from rjax.mechanics.clusters import CausalStates, causal_states
from rjax.mechanics.results import Decay, PastFuture
from rjax.mechanics.slices import TwoSlice, two_slice
from rjax.mechanics.spectrum import decay, past_future

__all__ = [
    "CausalStates",
    "Decay",
    "PastFuture",
    "TwoSlice",
    "causal_states",
    "decay",
    "past_future",
    "two_slice",
]

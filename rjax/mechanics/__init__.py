"""Computational mechanics through kernel CCA: what the past of a series shares with its future."""

from rjax.mechanics.clusters import causal_states
from rjax.mechanics.slices import two_slice
from rjax.mechanics.spectrum import decay, past_future

__all__ = ["causal_states", "decay", "past_future", "two_slice"]

"""What a model uses, as against what is only there: from derivatives, and from swaps."""

from rjax.causal.decoder import gradients, route
from rjax.causal.one_layer import effects
from rjax.causal.verdicts import interchange

__all__ = ["effects", "gradients", "interchange", "route"]

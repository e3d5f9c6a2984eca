"""Flax networks, their activations, and a loop to train them."""

from rjax.models.gru import GRU
from rjax.models.layers import Tap
from rjax.models.losses import cross_entropy, next_token_loss
from rjax.models.mlp import MLP
from rjax.models.run import Run, load_run, load_settings
from rjax.models.training import train
from rjax.models.transformer import Transformer
from rjax.sites.activations import capture, edited, patch
from rjax.sites.architectures import describe_block

__all__ = [
    "GRU",
    "MLP",
    "Run",
    "Tap",
    "Transformer",
    "capture",
    "cross_entropy",
    "describe_block",
    "edited",
    "load_run",
    "load_settings",
    "next_token_loss",
    "patch",
    "train",
]

"""The way into Flax models, NNX and Linen."""

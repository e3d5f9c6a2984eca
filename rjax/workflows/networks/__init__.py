"""Workflows that train Flax networks on processes, and route or probe their activations."""

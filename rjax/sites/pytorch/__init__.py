"""The way into PyTorch models."""

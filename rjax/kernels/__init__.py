"""Kernels and their feature maps."""

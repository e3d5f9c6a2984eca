"""Whitened views and their modes: dual (Gram matrices) and primal (moments)."""

"""Kernel CCA and routing: the public functions and their results."""

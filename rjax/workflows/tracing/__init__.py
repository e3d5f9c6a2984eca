"""Traces and rankings of a whole model, from Python and from a file of texts."""

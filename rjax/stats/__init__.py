"""Held-out evidence."""

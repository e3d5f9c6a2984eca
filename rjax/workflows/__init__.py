"""Whole jobs: a file to a report, and the demo."""

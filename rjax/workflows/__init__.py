"""Whole jobs: a file to a report, a network to a routing, a resumable stream, and the demos."""

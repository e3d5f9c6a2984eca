"""Studies: each trains what it needs, and writes a figure and JSON.

Run one with `python -m analysis.NAME --out DIR`. docs/findings.md has the results.
"""

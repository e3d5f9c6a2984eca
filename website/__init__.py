"""The documentation site: `python -m website`."""

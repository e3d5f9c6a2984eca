"""Recipes: a config in, checkpoints out. Run one with `python -m train.NAME --out DIR`."""

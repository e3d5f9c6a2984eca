"""`sweep`: a grid of routings that share their work."""

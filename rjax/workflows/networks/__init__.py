"""Where processes, Flax networks and routing meet."""

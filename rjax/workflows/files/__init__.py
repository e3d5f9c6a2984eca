"""From files of activations to a report."""

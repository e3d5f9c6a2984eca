"""Reading arrays and saving results."""

"""Array plumbing that every layer shares."""

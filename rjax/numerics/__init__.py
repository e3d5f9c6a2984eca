"""Array routines that every layer shares."""

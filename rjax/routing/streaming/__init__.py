"""A routing from rows that arrive batch by batch."""

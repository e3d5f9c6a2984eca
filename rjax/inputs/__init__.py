"""The one door: whatever a user passes becomes checked rows, numbers and keys."""

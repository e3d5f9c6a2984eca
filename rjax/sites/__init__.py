"""The one way into any model: its sites, edits to them, and runs on its own device."""

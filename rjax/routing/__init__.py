"""The one path, rows → statistics → whitened views → modes, and the entry points over it."""

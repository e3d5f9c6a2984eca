"""The `rjax` command: arguments, progress and exit codes."""

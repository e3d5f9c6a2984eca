"""`python -m rjax` is the `rjax` command."""

from rjax.cli.main import main

main()

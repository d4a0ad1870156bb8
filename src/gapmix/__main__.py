"""Run the command as ``python -m gapmix``."""

from gapmix.cli import run

raise SystemExit(run())

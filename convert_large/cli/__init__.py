"""The command line."""

from convert_large.cli.commands import main

__all__ = ["main"]

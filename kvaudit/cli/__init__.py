"""The command line: one thin module a command. Heavy imports wait until a command runs."""

from kvaudit.cli.app import main

__all__ = ["main"]

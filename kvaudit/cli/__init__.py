"""The command line. Its commands are thin, and import nothing heavy until they run."""

from kvaudit.cli.app import main

__all__ = ["main"]

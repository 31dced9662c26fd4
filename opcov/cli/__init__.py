"""The command line. `app` declares each command's flags and imports its module only when it runs,
which keeps `--help` quick. Nothing else imports this package.
"""

from opcov.cli.app import main

__all__ = ["main"]

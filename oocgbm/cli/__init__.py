"""The `oocgbm` command. To add a subcommand, list it in `commands.py` and write its module's `run`."""

from oocgbm.cli.entry import main

__all__ = ["main"]

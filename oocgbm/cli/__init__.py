"""The `oocgbm` command.

Start at `entry.py`. Each subcommand is listed in `commands.py`, and is the function `run` in the module of its name.
`config.py` and `tasks.py` turn LightGBM's command line, `oocgbm config=FILE`, into those subcommands.
"""

from oocgbm.cli.entry import main

__all__ = ["main"]

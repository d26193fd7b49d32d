"""Declares and parses the parameters.

Start at `table.py`, which declares each one for Python, the command line and the reference page alike. `parsing.py`
checks a user's settings against it and makes `Params`. `kinds.py` reads single values.
"""

from oocgbm.params.declaration import Role
from oocgbm.params.parsing import TEXT_OPTIONS, Params, canonical_name, canonical_names, parse_text_options
from oocgbm.params.table import PARAMETERS

__all__ = ["PARAMETERS", "TEXT_OPTIONS", "Params", "Role", "canonical_name", "canonical_names", "parse_text_options"]

"""Parameters: declared once in `table`, and read from there by Python, the command line and the reference page."""

from oocgbm.params.declaration import Role
from oocgbm.params.parsing import TEXT_OPTIONS, Params, canonical_name, canonical_names, parse_text_options
from oocgbm.params.table import PARAMETERS

__all__ = ["PARAMETERS", "TEXT_OPTIONS", "Params", "Role", "canonical_name", "canonical_names", "parse_text_options"]

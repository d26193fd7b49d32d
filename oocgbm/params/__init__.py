"""Parameters: declared once in `table`, and read from there by Python, the command line and the reference page."""

from oocgbm.params.table import PARAMETERS, Params, Role, canonical_names

__all__ = ["PARAMETERS", "Params", "Role", "canonical_names"]

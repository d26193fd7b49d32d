"""Trees, and LightGBM's model text."""

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import Tree

__all__ = ["Model", "Tree"]

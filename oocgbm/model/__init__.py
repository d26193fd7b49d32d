"""Trees, LightGBM's model text, and prediction."""

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import Tree

__all__ = ["Model", "Tree"]

"""Finished trees and their formats: LightGBM's model text, its JSON dump, and flat arrays for prediction.

Start at `ensemble.py` (`Model`) and `tree.py` (`Tree`).
"""

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import Tree

__all__ = ["Model", "Tree"]

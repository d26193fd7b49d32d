"""LightGBM's plots. matplotlib and graphviz are imported only when one is drawn.

`charts.py` and `trees.py` have the public functions. `tree_nodes.py` decides what a drawn tree's nodes say.
"""

from oocgbm.plotting.charts import plot_importance, plot_metric, plot_split_value_histogram
from oocgbm.plotting.trees import create_tree_digraph, plot_tree

__all__ = ["create_tree_digraph", "plot_importance", "plot_metric", "plot_split_value_histogram", "plot_tree"]

"""LightGBM's plots. matplotlib and graphviz are imported only when one is drawn.

Start at `plots.py`. `tree_nodes.py` decides what a drawn tree's nodes say, and `tree_drawing.py` where they go.
"""

from oocgbm.plotting.plots import (
    create_tree_digraph,
    plot_importance,
    plot_metric,
    plot_split_value_histogram,
    plot_tree,
)

__all__ = ["create_tree_digraph", "plot_importance", "plot_metric", "plot_split_value_histogram", "plot_tree"]

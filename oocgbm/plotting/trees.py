"""Draws one tree, as a matplotlib plot or a Graphviz graph."""

import html
from collections.abc import Collection
from typing import Any

from oocgbm.plotting.arguments import Pair, booster_of, check_pairs
from oocgbm.plotting.canvas import optional_module, pyplot
from oocgbm.plotting.tree_nodes import INK, LINE, PATH, describe_tree
from oocgbm.runtime.progress import log

# LightGBM's plot_tree passes these on to Graphviz, so scripts may give them.
_DIGRAPH_OPTIONS = {
    *("name", "comment", "filename", "directory", "format", "engine", "encoding", "renderer", "formatter"),
    *("graph_attr", "node_attr", "edge_attr", "body", "strict"),
}


def plot_tree(
    booster: Any,
    ax: Any = None,
    tree_index: int = 0,
    figsize: Pair | None = None,
    dpi: int | None = None,
    show_info: Collection[str] | None = None,
    precision: int | None = 3,
    orientation: str = "horizontal",
    example_case: Any = None,
    *,
    max_category_values: int = 10,
    **kwargs: Any,
) -> Any:
    """Draw one tree of a Booster or an estimator, with matplotlib alone, and return the axes.

    `show_info` adds any of "split_gain", "internal_value", "internal_weight", "internal_count", "leaf_weight",
    "leaf_count" and "data_percentage" to the nodes. `orientation` is "horizontal" or "vertical". `example_case` is an
    array or frame of one row, whose path is highlighted. Without `ax` or `figsize`, the figure is as large as the
    tree needs; otherwise the tree is scaled to fit.
    """
    pyplot()
    from oocgbm.plotting.tree_drawing import draw_tree

    check_pairs(figsize=figsize)
    for name in kwargs:
        if name not in _DIGRAPH_OPTIONS:
            raise TypeError(f"plot_tree() got an unexpected keyword argument {name!r}")
        log.warning("%s has no effect on plot_tree, which does not use Graphviz; create_tree_digraph does", name)
    nodes = describe_tree(booster_of(booster), tree_index, show_info, precision, example_case, max_category_values)
    return draw_tree(nodes, _is_horizontal(orientation), ax, figsize, dpi)


def create_tree_digraph(
    booster: Any,
    tree_index: int = 0,
    show_info: Collection[str] | None = None,
    precision: int | None = 3,
    orientation: str = "horizontal",
    example_case: Any = None,
    max_category_values: int = 10,
    **kwargs: Any,
) -> Any:
    """Return the tree of `plot_tree` as a `graphviz.Digraph`, whose constructor gets `kwargs`."""
    graphviz = optional_module("graphviz", "create_tree_digraph needs graphviz, unlike plot_tree: pip install graphviz")
    nodes = describe_tree(booster_of(booster), tree_index, show_info, precision, example_case, max_category_values)
    graph = graphviz.Digraph(**kwargs)
    font = {"fontname": "Helvetica", "fontcolor": INK}
    direction = "LR" if _is_horizontal(orientation) else "TB"
    graph.graph_attr = {"rankdir": direction, "nodesep": "0.1", "ranksep": "0.3"} | graph.graph_attr
    graph.node_attr = font | {"shape": "box"} | graph.node_attr
    graph.edge_attr = font | graph.edge_attr
    for node in nodes:
        stroke = {"color": PATH, "penwidth": "3"} if node.is_on_path else {"color": LINE}
        # Graphviz refuses an empty element.
        label = "<BR/>".join([f"<B>{_escaped(node.heading) or ' '}</B>", *map(_escaped, node.lines)])
        style = "filled" if node.children else "filled,rounded"
        # The backslashes of a tooltip are read twice.
        tooltip = _escaped(node.tooltip.replace("\\", "\\\\")) or None
        graph.node(node.name, f"<{label}>", style=style, fillcolor=node.fill, tooltip=tooltip, **stroke)
        if node.parent is not None:
            graph.edge(nodes[node.parent].name, node.name, node.answer, **stroke)
    return graph


def _is_horizontal(orientation: str) -> bool:
    if orientation not in ("horizontal", "vertical"):
        raise ValueError(f"orientation must be 'horizontal' or 'vertical', not {orientation!r}")
    return orientation == "horizontal"


def _escaped(text: str) -> str:
    r"""Escape text for a label, because Graphviz reads markup in it and also replaces \N and the like."""
    return html.escape(text).replace("\\", "\\\\")

"""The public plots: of importances, thresholds, learning curves and trees. Their signatures are LightGBM's."""

import html
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.booster import Booster, state_of
from oocgbm.plotting.canvas import Pair, chart_axes, check_canvas, literal, optional_module, pyplot, set_titles
from oocgbm.plotting.tree_nodes import INK, LINE, PATH, describe_tree, format_number
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import as_label

# The bars are limited, because matplotlib takes milliseconds to draw each one with its label.
_MOST_BARS = 500
_INCHES_PER_BAR, _INCHES_PER_CHARACTER, _INCHES_OF_MARGINS = 0.2, 0.08, 1.2
# LightGBM's plot_tree passes these on to Graphviz, so scripts may give them.
_DIGRAPH_OPTIONS = {
    *("name", "comment", "filename", "directory", "format", "engine", "encoding", "renderer", "formatter"),
    *("graph_attr", "node_attr", "edge_attr", "body", "strict"),
}


def plot_importance(
    booster: Any,
    ax: Any = None,
    height: float = 0.2,
    xlim: Pair | None = None,
    ylim: Pair | None = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "Feature importance",
    ylabel: str | None = "Features",
    importance_type: str = "auto",
    max_num_features: int | None = None,
    ignore_zero: bool = True,
    figsize: Pair | None = None,
    dpi: int | None = None,
    grid: bool = True,
    precision: int | None = 3,
    **kwargs: Any,
) -> Any:
    """Draw the feature importances of a Booster or an estimator as bars, at most 500, and return the axes.

    `importance_type` is "split", "gain" or "auto", which takes an estimator's `importance_type` and "split" for a
    Booster. The type replaces `@importance_type@` in `xlabel`. `kwargs` go to `Axes.barh`.
    """
    width, least_height = pyplot().rcParams["figure.figsize"]
    check_canvas(xlim=xlim, ylim=ylim, figsize=figsize)
    model = _booster_of(booster)
    if importance_type == "auto":
        importance_type = getattr(booster, "importance_type", "split")
    importance, names = model.feature_importance(importance_type), state_of(model).model.feature_names
    features = _ranked(importance, ignore_zero, max_num_features)
    values, labels = importance[features].tolist(), [as_label(names[feature]) for feature in features]
    numbers = [format_number(value, precision) if importance_type == "gain" else str(value) for value in values]
    figsize = figsize or (
        width + _INCHES_PER_CHARACTER * max(0, max(map(len, labels)) - 10),
        max(least_height, _INCHES_PER_BAR * len(labels) + _INCHES_OF_MARGINS),
    )
    with chart_axes(ax, figsize, dpi, grid) as ax:
        ax.bar_label(ax.barh(range(len(values)), values, height=height, **kwargs), numbers, padding=3)
        ax.set_yticks(range(len(values)), labels, **literal(labels))
        ax.set_xlim(xlim or (0, (values[-1] or 1) * (1.05 + 0.025 * len(numbers[-1]))))
        ax.set_ylim(ylim or (-1, len(values)))
        set_titles(ax, title, xlabel and xlabel.replace("@importance_type@", importance_type), ylabel, {})
    return ax


def _ranked(importance: np.ndarray, ignore_zero: bool, most: int | None) -> np.ndarray:
    """Return the indices of the `most` (at most 500) top features, best last. `ignore_zero` omits importances of 0."""
    features = np.argsort(importance, kind="stable")
    if ignore_zero:
        features = features[importance[features] > 0]
    if not len(features):
        raise ValueError("the model has no splits, so no feature has any importance; ignore_zero=False draws them all")
    if most is not None and most > 0:
        features = features[-most:]
    if len(features) > _MOST_BARS:
        log.warning("drawing the top %d of %d features; max_num_features chooses fewer", _MOST_BARS, len(features))
    return features[-_MOST_BARS:]


def plot_split_value_histogram(
    booster: Any,
    feature: int | str,
    bins: int | str | None = None,
    ax: Any = None,
    width_coef: float = 0.8,
    xlim: Pair | None = None,
    ylim: Pair | None = None,
    title: str | None = "Split value histogram for feature with @index/name@ @feature@",
    xlabel: str | None = "Feature split value",
    ylabel: str | None = "Count",
    figsize: Pair | None = None,
    dpi: int | None = None,
    grid: bool = True,
    **kwargs: Any,
) -> Any:
    """Draw a histogram of the thresholds of one numerical feature, given by index or name, and return the axes.

    `bins` is as for `Booster.get_split_value_histogram`. `kwargs` go to `Axes.bar`.
    """
    check_canvas(xlim=xlim, ylim=ylim, figsize=figsize)
    counts, edges = _booster_of(booster).get_split_value_histogram(feature, bins)
    if not counts.any():
        raise ValueError(f"feature {feature!r} is in no split, so it has no thresholds to draw")
    margin = 0.2 * (edges[-1] - edges[0])
    fields = {"@index/name@": "name" if isinstance(feature, str) else "index", "@feature@": as_label(feature)}
    with chart_axes(ax, figsize, dpi, grid) as ax:
        ax.bar((edges[:-1] + edges[1:]) / 2, counts, width=width_coef * np.diff(edges), **kwargs)
        if ax.get_yscale() == "linear":
            ax.locator_params("y", integer=True)
        ax.set_xlim(xlim or (edges[0] - margin, edges[-1] + margin))
        ax.set_ylim(ylim or (0, 1.1 * counts.max()))
        set_titles(ax, title, xlabel, ylabel, fields)
    return ax


def plot_metric(
    booster: Any,
    metric: str | None = None,
    dataset_names: Collection[str] | None = None,
    ax: Any = None,
    xlim: Pair | None = None,
    ylim: Pair | None = None,
    title: str | None = "Metric during training",
    xlabel: str | None = "Iterations",
    ylabel: str | None = "@metric@",
    figsize: Pair | None = None,
    dpi: int | None = None,
    grid: bool = True,
) -> Any:
    """Draw one metric by round, with a line for each data set, and return the axes.

    `booster` is the dictionary of `record_evaluation`, an estimator, or a Booster that `train` returned. `metric` is
    by default the last one.
    """
    check_canvas(xlim=xlim, ylim=ylim, figsize=figsize)
    metric, curves = _curves(_history_of(booster), metric, dataset_names)
    with chart_axes(ax, figsize, dpi, grid) as ax:
        handles, _ = ax.get_legend_handles_labels()
        for name, values in curves.items():
            handles += ax.plot(values, label=as_label(name), **({"marker": "o"} if len(values) == 1 else {}))
        # A legend drops the labels that start with an underscore, so the labels are set after it is made.
        labels = [handle.get_label() for handle in handles]
        for text, label in zip(ax.legend(handles, ["-"] * len(handles), loc="best").get_texts(), labels, strict=True):
            text.set(text=label, **literal([label]))
        ax.set_xlim(xlim or (0, max(1, *map(len, curves.values()))))
        if ax.get_xscale() == "linear":
            ax.locator_params("x", integer=True)
        if ylim:
            ax.set_ylim(ylim)
        set_titles(ax, title, xlabel, ylabel, {"@metric@": as_label(metric)})
    return ax


def _history_of(source: Any) -> Mapping[str, Mapping[str, Sequence[float]]]:
    if isinstance(source, Booster):
        history = source.report.get("metrics", {})
    else:
        history = source.evals_result_ if inspect.getattr_static(source, "evals_result_", None) is not None else source
    if not (isinstance(history, Mapping) and all(isinstance(metrics, Mapping) for metrics in history.values())):
        raise TypeError("booster must be a Booster, an estimator, or the dictionary that record_evaluation fills")
    if not any(history.values()):
        raise ValueError("there are no metrics to draw: train with a validation set; a model file keeps none")
    return history


def _curves(
    history: Mapping[str, Mapping[str, Sequence[float]]], metric: str | None, names: Collection[str] | None
) -> tuple[str, dict[str, Sequence[float]]]:
    """Return the metric to draw (by default the last in `history`) and `{data set: its values}` for `names`, or all."""
    if names is not None and (isinstance(names, str) or not len(names)):
        raise ValueError(f"dataset_names must be a list of one name or more, not {names!r}")
    for name in names or ():
        if name not in history:
            raise KeyError(f"no data set is named {name!r}; there are {list(history)}")
    chosen = {name: history[name] for name in names or history}
    known = list(dict.fromkeys(name for metrics in chosen.values() for name in metrics))
    if metric is None and known:
        # Under cv the last entry is a standard deviation, so take the last mean.
        metric = ([name for name in known if not name.endswith("-stdv")] or known)[-1]
        if len(known) > 1:
            log.warning("drawing %s; metric= chooses among %s", metric, ", ".join(known))
    if metric is None or metric not in known:
        raise KeyError(f"no metric is named {metric!r}; there are {known}")
    return metric, {name: metrics[metric] for name, metrics in chosen.items() if metric in metrics}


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
    check_canvas(figsize=figsize)
    from oocgbm.plotting.tree_drawing import draw_tree

    for name in kwargs:
        if name not in _DIGRAPH_OPTIONS:
            raise TypeError(f"plot_tree() got an unexpected keyword argument {name!r}")
        log.warning("%s has no effect on plot_tree, which does not use Graphviz; create_tree_digraph does", name)
    nodes = describe_tree(_booster_of(booster), tree_index, show_info, precision, example_case, max_category_values)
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
    """Return one tree as a `graphviz.Digraph`, whose constructor gets `kwargs`. See `plot_tree` for the rest."""
    graphviz = optional_module("graphviz", "create_tree_digraph needs graphviz, unlike plot_tree: pip install graphviz")
    nodes = describe_tree(_booster_of(booster), tree_index, show_info, precision, example_case, max_category_values)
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
        # Graphviz unescapes a tooltip twice, so its backslashes are doubled twice.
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


def _booster_of(model: Any) -> Booster:
    """Return `model` if it is a Booster, or an estimator's Booster. An unfitted estimator raises NotFittedError."""
    booster = model.booster_ if inspect.getattr_static(model, "booster_", None) else model
    if not isinstance(booster, Booster):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"booster must be a Booster or a scikit-learn estimator of oocgbm's, not {kind}")
    return booster

"""Plots of importances, learning curves and thresholds."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.booster import Booster
from oocgbm.plotting.arguments import Pair, booster_of, check_pairs, format_number, has_attribute
from oocgbm.plotting.canvas import chart_axes, literal, pyplot, set_titles
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import as_label

# matplotlib takes milliseconds for each labelled bar.
_MOST_BARS = 500
_INCHES_PER_BAR, _INCHES_PER_CHARACTER, _INCHES_OF_MARGINS = 0.2, 0.08, 1.2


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
    """Draw the importance of the top 500 features of a Booster or an estimator as bars, and return the axes.

    `importance_type` is "split", "gain", or "auto" for the estimator's own and otherwise "split". It replaces
    `@importance_type@` in `xlabel`. `kwargs` go to `Axes.barh`.
    """
    width, least_height = pyplot().rcParams["figure.figsize"]
    check_pairs(xlim=xlim, ylim=ylim, figsize=figsize)
    model = booster_of(booster)
    if importance_type == "auto":
        importance_type = getattr(booster, "importance_type", "split")
    importance, names = model.feature_importance(importance_type), model.feature_name()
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
    """Return the indices of the features to draw, with the most important last."""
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
    pyplot()
    check_pairs(xlim=xlim, ylim=ylim, figsize=figsize)
    counts, edges = booster_of(booster).get_split_value_histogram(feature, bins)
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
    pyplot()
    check_pairs(xlim=xlim, ylim=ylim, figsize=figsize)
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
        history = source.evals_result_ if has_attribute(source, "evals_result_") else source
    if not (isinstance(history, Mapping) and all(isinstance(metrics, Mapping) for metrics in history.values())):
        raise TypeError("booster must be a Booster, an estimator, or the dictionary that record_evaluation fills")
    if not any(history.values()):
        raise ValueError("there are no metrics to draw: train with a validation set; a model file keeps none")
    return history


def _curves(
    history: Mapping[str, Mapping[str, Sequence[float]]], metric: str | None, names: Collection[str] | None
) -> tuple[str, dict[str, Sequence[float]]]:
    """Return the name of the metric to draw, and its values for each chosen data set."""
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

"""Converts a model to LightGBM's nested dictionaries, or its table of nodes. Nothing recurses: trees can be deep."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.ensemble import Model
from oocgbm.model.pandas_categories import pandas_categorical
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT, Tree, members_of

Hook = Callable[[dict[str, Any]], Any]

# JSON has no infinity, so this value stands for it.
_LARGEST = 1e300
_MISSING_TYPES = ("None", "Zero", "NaN")
_NODE_COLUMNS = (
    *("tree_index", "node_depth", "node_index", "left_child", "right_child", "parent_index", "split_feature"),
    *("split_gain", "threshold", "decision_type", "missing_direction", "missing_type", "value", "weight", "count"),
)


def dump_model(model: Model, first_round: int, importance_type: str, object_hook: Hook | None) -> dict[str, Any]:
    """Return the dict of `Booster.dump_model`. Rounds count from `first_round`. `object_hook` is as in `json.loads`."""
    hook = object_hook or (lambda fields: fields)
    names = model.feature_names
    importances = zip(names, model.feature_importance(importance_type).tolist(), strict=True)
    infos = zip(names, model.feature_infos, strict=True)
    trees = enumerate(model.trees, first_round * model.trees_per_round)
    dump = {
        "name": "tree",
        "version": "v4",
        "num_class": model.trees_per_round,
        "num_tree_per_iteration": model.trees_per_round,
        "label_index": model.label_index,
        "max_feature_idx": len(names) - 1,
        **({"objective": model.lightgbm_objective} if model.objective else {}),
        "average_output": model.average_output,
        "feature_names": list(names),
        "monotone_constraints": _integers(model.monotone_constraints.split(), "monotone_constraints"),
        "feature_infos": hook({name: hook(_feature_info(info)) for name, info in infos if info != "none"}),
        "tree_info": [hook(_tree_info(index, tree, hook)) for index, tree in trees],
        "feature_importances": hook({name: int(min(value, _LARGEST)) for name, value in importances if value >= 1}),
    }
    dump = hook(dump)
    dump["pandas_categorical"] = pandas_categorical(model)
    return dump


def node_table(model: Model) -> Any:
    """Return a pandas frame with a row for each split and leaf, taking each tree depth first."""
    try:
        import pandas as pd
    except ImportError:
        raise ImportError("trees_to_dataframe needs pandas: pip install pandas") from None
    if not model.trees:
        raise InputError("the model has no trees to list")
    rows = [row for index, tree in enumerate(model.trees) for row in _node_rows(index, tree, model.feature_names)]
    return pd.DataFrame(rows, columns=_NODE_COLUMNS)


def split_value_histogram(model: Model, feature: int | str, bins: int | str | None, xgboost_style: bool) -> Any:
    """Return the counts and edges of a histogram of a feature's thresholds.

    With `xgboost_style`, return a table of the upper edge and count of each bin that is not empty.
    """
    names = model.feature_names
    if feature not in (names if isinstance(feature, str) else range(len(names))):
        raise InputError(f"the model has no feature {feature!r}")
    number = names.index(feature) if isinstance(feature, str) else feature
    chosen = model.join_trees("split_feature", np.int64) == number
    if (model.join_trees("decision_type", np.uint8)[chosen] & CATEGORICAL).any():
        raise InputError(f"feature {feature!r} is categorical, so its splits have no values for a histogram")
    thresholds = model.join_trees("threshold", np.float64)[chosen].clip(-_LARGEST, _LARGEST)
    distinct = len(np.unique(thresholds))
    if bins is None:
        bins = max(distinct, 1)
    elif xgboost_style and isinstance(bins, int):
        bins = max(min(distinct, bins), 1)
    counts, edges = np.histogram(thresholds, bins)
    if not xgboost_style:
        return counts, edges
    table = np.column_stack([edges[1:], counts])[counts > 0]
    try:
        import pandas as pd
    except ImportError:
        return table
    return pd.DataFrame(table, columns=["SplitValue", "Count"])


def _feature_info(info: str) -> dict[str, Any]:
    if not info.startswith("["):
        codes = _integers(info.split(":"), "feature_infos")
        return {"min_value": min(codes), "max_value": max(codes), "values": codes}
    try:
        low, high = _numbers(np.array(info.strip("[]").split(":"), np.float64).clip(-_LARGEST, _LARGEST))
    except ValueError:
        raise InputError(f"the model's feature_infos holds {info[:60]!r}, which is not a range") from None
    return {"min_value": low, "max_value": high, "values": []}


def _tree_info(index: int, tree: Tree, hook: Hook) -> dict[str, Any]:
    nodes = _nodes(tree)
    for node, _, _ in reversed(list(tree.depth_first())):
        if node >= 0:
            nodes[node]["left_child"] = nodes[tree.left_child[node]]
            nodes[node]["right_child"] = nodes[tree.right_child[node]]
        nodes[node] = hook(nodes[node])
    return {
        "tree_index": index,
        "num_leaves": tree.num_leaves,
        "num_cat": 0 if tree.cat_boundaries is None else len(tree.cat_boundaries) - 1,
        "shrinkage": _numbers(np.array([tree.shrinkage]))[0],
        "tree_structure": nodes[0],
    }


def _node_rows(index: int, tree: Tree, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    def label(node: int) -> str:
        return f"{index}-S{node}" if node >= 0 else f"{index}-L{~node}"

    nodes = _nodes(tree)
    for node, parent, depth in tree.depth_first():
        fields = nodes[node]
        row = {"tree_index": index, "node_depth": depth + 1, "node_index": label(node)}
        if parent is not None:
            row["parent_index"] = label(parent)
        if node >= 0:
            row |= fields | {
                "left_child": label(tree.left_child[node]),
                "right_child": label(tree.right_child[node]),
                "split_feature": names[fields["split_feature"]],
                "missing_direction": "left" if fields["default_left"] else "right",
            }
        for statistic in ("value", "weight", "count") if tree.num_leaves > 1 else ("value",):
            row[statistic] = fields[f"{'internal' if node >= 0 else 'leaf'}_{statistic}"]
        yield tuple(map(row.get, _NODE_COLUMNS))


def _nodes(tree: Tree) -> list[dict[str, Any]]:
    """Return a dict for each split and then, in reverse, each leaf, so that a negative child indexes its leaf."""
    if tree.num_leaves == 1:
        return [{"leaf_value": _numbers(tree.leaf_value)[0], "leaf_count": int(tree.leaf_count[0])}]
    decisions = tree.decision_type.tolist()
    thresholds: list[Any] = _numbers(tree.threshold.clip(-_LARGEST, _LARGEST))
    for split in np.flatnonzero(tree.decision_type & CATEGORICAL).tolist():
        assert tree.cat_boundaries is not None
        assert tree.cat_threshold is not None
        members = members_of(tree.cat_boundaries, tree.cat_threshold, thresholds[split])
        thresholds[split] = "||".join(map(str, members.tolist()))
    splits = _records(
        split_index=list(range(len(decisions))),
        split_feature=tree.split_feature.tolist(),
        split_gain=_numbers(tree.split_gain.clip(-_LARGEST, _LARGEST)),
        threshold=thresholds,
        decision_type=["==" if decision & CATEGORICAL else "<=" for decision in decisions],
        default_left=[bool(decision & DEFAULT_LEFT) for decision in decisions],
        missing_type=[_MISSING_TYPES[decision >> MISSING_SHIFT] for decision in decisions],
        internal_value=_numbers(tree.internal_value),
        internal_weight=_numbers(tree.internal_weight),
        internal_count=tree.internal_count.tolist(),
    )
    leaves = _records(
        leaf_index=list(range(tree.num_leaves)),
        leaf_value=_numbers(tree.leaf_value),
        leaf_weight=_numbers(tree.leaf_weight),
        leaf_count=tree.leaf_count.tolist(),
    )
    return splits + leaves[::-1]


def _records(**columns: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _numbers(values: np.ndarray) -> list[int | float]:
    """Return `values` with whole numbers as ints, as in LightGBM's JSON, so that frames get LightGBM's dtypes."""
    floats = values.astype(np.float64).tolist()
    return [int(value) if abs(value) < 1e17 and value.is_integer() else value for value in floats]


def _integers(words: list[str], line: str) -> list[int]:
    try:
        return [int(word) for word in words]
    except ValueError:
        raise InputError(f"the model's {line} holds a value that is not a whole number") from None

"""Decides what the nodes of a drawn tree say, for matplotlib and Graphviz alike."""

import dataclasses
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from oocgbm.booster import Booster, state_of
from oocgbm.model.pandas_categories import known_lists
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT, Tree, members_of
from oocgbm.runtime.user_text import as_label
from oocgbm_storage import MISSING_NAN, MISSING_ZERO

INK, LINE, PATH = "#1c2430", "#8792a2", "#1f5fd6"
_SPLIT_FILL, _LEAF_FILL = "#ffffff", "#e9eff8"
# The caption and the fill of a split, by its feature's monotone constraint.
_CONSTRAINED = {"1": ("increasing", "#dcf5dc"), "-1": ("decreasing", "#fbe0e0")}
_SPLIT_INFO = ("split_gain", "internal_value", "internal_weight", "internal_count")
_LEAF_INFO = ("leaf_weight", "leaf_count")
_INFO = (*_SPLIT_INFO, *_LEAF_INFO, "data_percentage")
_CATEGORY_LENGTH, _LINE_LENGTH = 28, 28


@dataclasses.dataclass
class Node:
    """One box of a drawn tree: a split or a leaf. `parent` and `children` are indices in the list of nodes."""

    name: str  # "split3" or "leaf0", as in LightGBM's graphs
    heading: str
    lines: list[str]
    fill: str
    parent: int | None = None
    answer: str = ""  # "yes" or "no", the answer to the parent's question that leads here
    depth: int = 0
    children: list[int] = dataclasses.field(default_factory=list)
    is_on_path: bool = False  # whether the row `example_case` passes through it
    tooltip: str = ""  # all of a split's categories, if `lines` leaves some out


def describe_tree(
    booster: Booster,
    tree_index: int,
    show_info: Collection[str] | None,
    precision: int | None,
    example_case: Any,
    max_category_values: int,
) -> list[Node]:
    """Return the nodes of one tree, level by level from the root. The arguments are those of `plot_tree`."""
    trees = state_of(booster).model.trees
    if not -len(trees) <= tree_index < len(trees):
        raise IndexError(f"tree_index is {tree_index}, but the model has {len(trees)} trees")
    show_info = [show_info] if isinstance(show_info, str) else list(show_info or ())
    for info in show_info:
        if info not in _INFO:
            raise ValueError(f"show_info has {info!r}, which is not one of {', '.join(_INFO)}")
    tree = trees[tree_index]
    writer = _NodeWriter(booster, tree, show_info, precision, max_category_values)
    codes = [0 if tree.num_leaves > 1 else ~0]
    nodes = [writer.node(codes[0])]
    for index, code in enumerate(codes):
        if code >= 0:
            for answer, child in (("yes", int(tree.left_child[code])), ("no", int(tree.right_child[code]))):
                nodes[index].children.append(len(nodes))
                node = writer.node(child)
                node.parent, node.answer, node.depth = index, answer, nodes[index].depth + 1
                nodes.append(node)
                codes.append(child)
    if example_case is not None:
        step: int | None = codes.index(~_leaf_of(example_case, booster, tree_index % len(trees)))
        while step is not None:
            nodes[step].is_on_path, step = True, nodes[step].parent
    return nodes


def _leaf_of(example: Any, booster: Booster, tree_index: int) -> int:
    if getattr(example, "shape", ())[:-1] != (1,):
        raise ValueError("example_case must be a 2-D array or a data frame with a single row")
    round_index, class_index = divmod(tree_index, booster.num_model_per_iteration())
    leaves = booster.predict(example, start_iteration=round_index, num_iteration=1, pred_leaf=True)
    return int(np.ravel(leaves)[class_index])


class _NodeWriter:
    """Makes the `Node`, with its text and colour, for each split and leaf of one tree."""

    def __init__(
        self, booster: Booster, tree: Tree, show_info: Sequence[str], precision: int | None, most_categories: int
    ) -> None:
        model = state_of(booster).model
        self._names, self._categories = model.feature_names, known_lists(model)
        self._constraints = dict(enumerate(model.monotone_constraints.split()))
        self._tree, self._show_info = tree, show_info
        self._precision, self._most_categories = precision, max(most_categories, 1)

    def node(self, code: int) -> Node:
        """Return the node for `code`, which is the index of a split, or `~index` for a leaf."""
        tree = self._tree
        if code < 0:
            lines = [f"leaf {~code}", *self._statistics(_LEAF_INFO, ~code, tree.leaf_count)]
            return Node(f"leaf{~code}", self._number(tree.leaf_value[~code]), lines, _LEAF_FILL)
        feature = int(tree.split_feature[code])
        node = Node(f"split{code}", as_label(self._names[feature]), [], _SPLIT_FILL)
        if tree.decision_type[code] & CATEGORICAL:
            node.lines, node.tooltip = self._membership(code, feature)
        else:
            node.lines = [self._comparison(code)]
        node.lines += self._statistics(_SPLIT_INFO, code, tree.internal_count)
        if constrained := _CONSTRAINED.get(self._constraints.get(feature, "")):
            node.lines.append(constrained[0])
            node.fill = constrained[1]
        return node

    def _comparison(self, split: int) -> str:
        threshold, decision = self._tree.threshold[split], int(self._tree.decision_type[split])
        missing, goes_left = decision >> MISSING_SHIFT, bool(decision & DEFAULT_LEFT)
        if missing == MISSING_ZERO:
            exception = " or 0 or missing" if goes_left else " and not 0" * bool(threshold >= 0)
        else:
            exception = " or missing" * (missing == MISSING_NAN and goes_left)
        return f"≤ {self._number(threshold)}{exception}"

    def _membership(self, split: int, feature: int) -> tuple[list[str], str]:
        """Return a categorical split's "in {a, b}" as lines, and a tooltip of all categories if the lines omit some."""
        tree, names = self._tree, self._categories.get(feature, [])
        assert tree.cat_boundaries is not None
        assert tree.cat_threshold is not None
        codes = members_of(tree.cat_boundaries, tree.cat_threshold, tree.threshold[split]).tolist()
        members = [as_label(names[code] if code < len(names) else code, _CATEGORY_LENGTH) for code in codes]
        # So that a line never breaks within a name, the names are wrapped as words without spaces.
        words = [_quoted(member).replace(" ", "\0") for member in members[: self._most_categories]]
        hidden = len(members) - len(words)
        text = "in {" + ", ".join(words + [f"+{hidden:,}\0more"] * bool(hidden)) + "}"
        lines = textwrap.wrap(text, _LINE_LENGTH, break_long_words=False, break_on_hyphens=False)
        return [line.replace("\0", " ") for line in lines], ", ".join(map(_quoted, members)) if hidden else ""

    def _statistics(self, fields: Sequence[str], index: int, counts: np.ndarray) -> list[str]:
        lines = []
        for field in (field for field in fields if field in self._show_info):
            value = getattr(self._tree, field)[index]
            lines.append(f"{field.partition('_')[2]}: {f'{value:,}' if 'count' in field else self._number(value)}")
        # A converted model may have no counts.
        if "data_percentage" in self._show_info and (rows := int(self._tree.leaf_count.sum())):
            lines.append(f"{int(counts[index]) / rows:.2%} of data")
        return lines

    def _number(self, value: float) -> str:
        return format_number(float(value), self._precision)


def format_number(value: float, precision: int | None) -> str:
    if precision is not None and precision < 0:
        raise ValueError(f"precision must be None or at least 0, not {precision}")
    # A threshold that only sets missing values apart would have 300 digits.
    return str(value) if precision is None or abs(value) >= 1e16 else f"{value:.{precision}f}"


def _quoted(category: str) -> str:
    return f'"{category}"' if "," in category or category != category.strip() or not category else category

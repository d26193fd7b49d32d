"""One decision tree, in LightGBM's layout."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

# decision_type = CATEGORICAL | DEFAULT_LEFT | missing type << MISSING_SHIFT
CATEGORICAL = 1
DEFAULT_LEFT = 2
MISSING_SHIFT = 2


@dataclasses.dataclass(eq=False)
class Tree:
    """One tree as arrays. The `leaf_` arrays have an entry for each leaf, and the others one for each split.

    Split 0 is the root, and a negative child `c` is leaf `~c`. A value up to the threshold goes left. The threshold of
    a categorical split is an index k: `cat_threshold[cat_boundaries[k]:cat_boundaries[k + 1]]` are the 32-bit words of
    the set of categories that go left. Values include the shrinkage.
    """

    split_feature: np.ndarray
    split_gain: np.ndarray
    threshold: np.ndarray
    decision_type: np.ndarray
    left_child: np.ndarray
    right_child: np.ndarray
    leaf_value: np.ndarray
    leaf_weight: np.ndarray
    leaf_count: np.ndarray  # int64
    internal_value: np.ndarray
    internal_weight: np.ndarray
    internal_count: np.ndarray  # int64
    shrinkage: float = 1.0
    cat_boundaries: np.ndarray | None = None
    cat_threshold: np.ndarray | None = None

    @property
    def num_leaves(self) -> int:
        return len(self.leaf_value)

    def scaled(self, factor: float) -> "Tree":
        """Return this tree with its values, and so its shrinkage, multiplied by `factor`."""
        values = {"leaf_value": self.leaf_value * factor, "internal_value": self.internal_value * factor}
        return dataclasses.replace(self, **values, shrinkage=self.shrinkage * factor)

    def depth_first(self) -> Iterator[tuple[int, int | None, int]]:
        """Yield (node, parent, depth) in preorder, left side first. A node is a split's number, or `~leaf`."""
        left, right = self.left_child.tolist(), self.right_child.tolist()
        waiting: list[tuple[int, int | None, int]] = [(0 if left else ~0, None, 0)]
        while waiting:
            node, _, depth = visit = waiting.pop()
            yield visit
            if node >= 0:
                waiting += (right[node], node, depth + 1), (left[node], node, depth + 1)

    def sum_below_splits(self, by_leaf: np.ndarray) -> np.ndarray:
        """Return, for each split, the total of the integers `by_leaf` over the leaves below it."""
        children = list(zip(self.left_child.tolist(), self.right_child.tolist(), strict=True))
        top_down = [node for node, _, _ in self.depth_first() if node >= 0]
        # With the leaves reversed at the end, a negative child indexes its leaf.
        totals = [0] * len(children) + by_leaf[::-1].tolist()
        for split in reversed(top_down):
            left, right = children[split]
            totals[split] = totals[left] + totals[right]
        return np.array(totals[: len(children)], np.int64)


def join_sets(sets: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Pack sets of whole numbers into the two arrays `cat_boundaries` and `cat_threshold`."""
    boundaries = np.cumsum([0, *(int(members.max(initial=0)) // 32 + 1 for members in sets)], dtype=np.int64)
    words = np.zeros(boundaries[-1], np.uint32)
    for first, members in zip(boundaries, sets, strict=False):
        np.bitwise_or.at(words, first + members // 32, (1 << members % 32).astype(np.uint32))
    return boundaries, words


def members_of(boundaries: np.ndarray, words: np.ndarray, index: float) -> np.ndarray:
    """Return the members, ascending, of the set `index` among those that `join_sets` packed."""
    bits = words[boundaries[int(index)] : boundaries[int(index) + 1]]
    filled = np.flatnonzero(bits)
    word, bit = np.nonzero(bits[filled, None] >> np.arange(32, dtype=np.uint32) & 1)
    return 32 * filled[word] + bit

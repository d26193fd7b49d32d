"""Where the boxes of a tree go, so that none overlap and little room is wasted."""

from collections.abc import Sequence

import numpy as np

from oocgbm.plotting.tree_nodes import Node


def place_across(nodes: Sequence[Node], breadths: np.ndarray, gap: float) -> np.ndarray:
    """Each node's centre within its level. Two subtrees are pushed together until they are `gap` apart somewhere."""
    centres = np.zeros(len(nodes))  # at first, from the parent's
    outlines: dict[int, np.ndarray] = {}  # by subtree: [levels, (first edge, last edge)], from its root's centre
    for index in reversed(range(len(nodes))):
        outline = np.array([[-0.5, 0.5]]) * breadths[index]
        if children := nodes[index].children:
            first, second = map(outlines.pop, children)
            shared = min(len(first), len(second))
            half = ((first[:shared, 1] - second[:shared, 0]).max() + gap) / 2
            centres[children] = -half, half
            first, second = first - half, second + half
            both = np.stack([first[:shared, 0], second[:shared, 1]], axis=1)
            outline = np.concatenate([outline, both, first[shared:], second[shared:]])
        outlines[index] = outline
    centres[0] = -outlines[0][:, 0].min()
    for index, node in enumerate(nodes):
        centres[node.children] += centres[index]
    return centres


def place_levels(nodes: Sequence[Node], lengths: np.ndarray, gap: float) -> np.ndarray:
    """Where each level starts, and then where one more would."""
    longest = np.zeros(nodes[-1].depth + 1)
    np.maximum.at(longest, [node.depth for node in nodes], lengths)
    return np.concatenate([[0], np.cumsum(longest + gap)])

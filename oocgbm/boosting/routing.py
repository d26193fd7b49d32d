"""Turns splits into the tables with which the kernels send rows down a tree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.nodes import Node
from oocgbm_kernels import Device
from oocgbm_kernels.records import ROUTE, Buffer
from oocgbm_storage import GROUP_BYTES, MISSING_NAN, FeatureTable


class RouteStep(NamedTuple):
    groups: np.ndarray
    """The groups that the step's page must hold."""
    routes: Buffer


def route_table(
    features: FeatureTable, parents: Sequence[Node], trees: range, nodes: int, groups: np.ndarray
) -> np.ndarray:
    """ROUTE [trees, nodes] for a page that holds `groups`."""
    facts = [
        (
            node.tree,
            node.number,
            node.children[0].number,
            node.split.feature,
            node.split.threshold,
            node.split.missing_left,
        )
        for node in parents
    ]
    tree, number, left_child, feature, threshold, missing_left = np.array(facts).T
    group, byte = np.divmod(features.byte_offset[feature], GROUP_BYTES)
    routes = np.empty(len(parents), ROUTE)
    routes["left_child"] = left_child
    routes["strip"] = np.searchsorted(groups, group)
    routes["width"] = features.group_widths[group]
    routes["bit_offset"] = 8 * byte + features.bit_shift[feature]
    routes["bits"] = features.bits[feature]
    routes["threshold"] = threshold
    routes["missing_bin"] = np.where(features.missing[feature] == MISSING_NAN, features.num_bins[feature] - 1, -1)
    routes["missing_left"] = missing_left
    table = np.zeros((len(trees), nodes), ROUTE)
    table[tree - trees.start, number] = routes
    return table


def route_steps(
    device: Device, features: FeatureTable, parents: Sequence[Node], trees: range, nodes: int, page_groups: int
) -> Iterator[RouteStep]:
    """Steps that apply the splits of `parents`, upper ones first, each from a page of at most `page_groups` groups."""
    group_of = (features.byte_offset[[node.split.feature for node in parents]] // GROUP_BYTES).tolist()
    members = set(parents)
    independent = not any(child in members for node in parents for child in node.children)
    order = sorted(range(len(parents)), key=lambda index: (0 if independent else parents[index].depth, group_of[index]))
    steps: list[tuple[set[int], list[Node]]] = []
    for index in order:
        if not steps or (len(steps[-1][0]) == page_groups and group_of[index] not in steps[-1][0]):
            steps.append((set(), []))
        steps[-1][0].add(group_of[index])
        steps[-1][1].append(parents[index])
    for group_set, step_parents in steps:
        groups = np.array(sorted(group_set), np.int32)
        yield RouteStep(groups, device.put(route_table(features, step_parents, trees, nodes, groups)))

"""Best splits of eight rows, worked out by hand. A side with label sum S and n rows scores S^2 / (n + lambda_l2)."""

import numpy as np
import pytest

from oocgbm.scan.finder import ScanningFinder
from oocgbm.scan.survey import Questions, survey
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.nodes import Nodes
from oocgbm_kernels.records import LANES, NO_FEATURE
from tiny_engine import nodes_of_rows, scanner_and_batch

COLUMNS = [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 0, 1, 0, 1]]
LABELS = [1, 1, 3, 3, 10, 14, 10, 14]
ROOT_GAIN = 8**2 / 4 + 48**2 / 4 - 56**2 / 8
LEFT_GAIN, RIGHT_GAIN = 2**2 / 2 + 6**2 / 2 - 8**2 / 4, 20**2 / 2 + 28**2 / 2 - 48**2 / 4


def root_split(columns, labels, **settings):
    with scanner_and_batch(columns, labels, **settings) as (scanner, batch):
        (split,) = ScanningFinder(scanner, batch).search_roots(nodes := Nodes(batch)).splits.view(np.recarray)
    return nodes.searches[0], split, batch.specs[0].scales


def test_the_root_gets_its_totals_and_its_best_split(device_type):
    root, split, (gradient, hessian) = root_split(COLUMNS, LABELS, device_type=device_type)
    assert (root["gradient"], root["hessian"]) == (-56 * gradient.histogram, 8 * hessian.histogram)
    assert (split.left_gradient, split.left_hessian) == (-8 * gradient.histogram, 4 * hessian.histogram)
    assert (split.feature, split.threshold, split.left_rows, split.rows) == (0, 0, 4, 8)
    assert split.gain == pytest.approx(ROOT_GAIN) == 200


@pytest.mark.parametrize(
    ("settings", "feature", "gain"),
    [
        ({"lambda_l2": 4}, 0, 8**2 / 8 + 48**2 / 8 - 56**2 / 12),
        ({"lambda_l1": 2}, 0, 6**2 / 4 + 46**2 / 4 - 54**2 / 8),
        ({"monotone_constraints": [-1, 0, 0]}, 2, 24**2 / 4 + 32**2 / 4 - 56**2 / 8),
        ({"interaction_constraints": [[1]]}, 1, 26**2 / 4 + 30**2 / 4 - 56**2 / 8),
        ({"min_sum_hessian_in_leaf": 4.5}, NO_FEATURE, 0),
        ({"min_gain_to_split": 201}, NO_FEATURE, 0),
    ],
)
def test_the_rules_reach_the_search(device_type, settings, feature, gain):
    split = root_split(COLUMNS, LABELS, device_type=device_type, **settings)[1]
    assert (split.feature, split.gain) == (feature, pytest.approx(gain))


@pytest.mark.parametrize(("label_of_missing", "missing_left"), [(0, 1), (6, 0)])
def test_missing_values_go_to_the_side_that_they_resemble(device_type, label_of_missing, missing_left):
    labels = [0, 0, 6, 6, label_of_missing, label_of_missing]
    split = root_split([[1, 1, 2, 2, np.nan, np.nan]], labels, device_type=device_type)[1]
    assert (split.missing_left, split.left_rows, split.gain) == (missing_left, 2 + 2 * missing_left, pytest.approx(48))


@pytest.mark.parametrize(("subtracts", "slots", "scans"), [(True, 4, 2), (False, 4, 2), (False, 1, 3)])
def test_children_get_the_same_splits_with_or_without_subtraction(device_type, subtracts, slots, scans):
    with scanner_and_batch(COLUMNS, LABELS, device_type=device_type, num_leaves=4, max_depth=2) as (scanner, batch):
        scanner.holds_whole_histograms, scanner.slots = subtracts, slots
        grown = grow_trees(ScanningFinder(scanner, batch), batch)
        assert nodes_of_rows(scanner) == [1, 1, 1, 1, 2, 2, 2, 2]
        assert scanner._traffic.passes == scans
    found = [(node, *grown.nodes.splits[["feature", "rows", "gain"]][node]) for node in grown.inner[0]]
    expected = [(0, 0, 8, ROOT_GAIN), (2, 2, 4, RIGHT_GAIN), (1, 1, 4, LEFT_GAIN)]
    assert found == list(map(pytest.approx, expected))


def test_a_survey_searches_a_parent_and_its_children_in_one_scan_and_notes_each_features_best_gain(device_type):
    with scanner_and_batch(COLUMNS, LABELS, device_type=device_type, num_leaves=3) as (scanner, batch):
        nodes, scans = grow_trees(ScanningFinder(scanner, batch), batch).nodes, scanner._traffic.passes
        gains = scanner.rows.device.zeros((1, scanner.layout.bands * LANES), np.float32)
        splits = survey(scanner, nodes, Questions(*np.array([[0, 1, 2], [0, 1, 1], [1, 2, 3]])), gains)
        assert scanner._traffic.passes == scans + 1
        assert scanner.gains_of(gains).tolist() == [[ROOT_GAIN, LEFT_GAIN, RIGHT_GAIN]]
    assert splits["feature"].tolist() == [0, 1, 2]

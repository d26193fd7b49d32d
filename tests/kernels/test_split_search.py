"""The kernels that search histograms for the best splits."""

import numpy as np
import pytest

from kernel_samples import Table
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.records import (
    HIGHEST_CATEGORIES,
    LOWEST_CATEGORIES,
    NO_FEATURE,
    NODE_SEARCH,
    ONE_CATEGORY,
    SPARE_CANDIDATES,
    SPLIT,
    WRONG_SUMS,
    BestSplits,
    Searches,
    no_splits,
)
from oocgbm_kernels.rules import SplitRules

NO_RULES = SplitRules(0.0, 0.0, 0.0, 0.0, 0.0, 1e-3, 1)
NO_LIMITS = (-1, -np.inf, np.inf, 1.0, 0, 2**64 - 1, 0)
ALLOWED_FEATURES = np.arange(1, 49, 2)


def search(device, table, histograms, searches, bucket_rows, rules, features, categories=None, limits=NO_LIMITS):
    """Two panels in turn. Returns the splits, the masks, the histograms afterwards, and two lines of gains.

    The searches come without their totals, which are those of the last feature unless `table.totals` has them.
    """
    totals = table.totals if hasattr(table, "totals") else histograms[:, table.cells(-1)].sum(axis=1)
    searches = [
        (fields[0], *(totals[fields[4]] - (fields[5] >= 0) * totals[fields[5]]), *fields[1:], *limits)
        for fields in searches
    ]
    masks = np.zeros((1 + len(searches), table.layout.bands), np.uint32)
    masks[0] = table.layout.mask_of(features)
    masks, best, after = device.put(masks), device.put(no_splits(len(searches))), []
    gains = device.zeros((2, table.layout.bands * 32), np.float32)
    for groups in filter(None, (range(1), range(1, table.groups))):
        panel = table.layout.panel(groups)
        part = device.put(histograms[:, panel.cells.start : panel.cells.stop].copy())
        steering = device.put(np.array(searches, NODE_SEARCH)), device.put(np.array(bucket_rows))
        question = Searches(*steering, rules, masks, device.put(table.layout.mask_of(ALLOWED_FEATURES)[None]))
        found = BestSplits(best, device.empty(len(searches) + SPARE_CANDIDATES, SPLIT), categories, gains)
        device.kernels.find_splits(table.layout.placed(device.put), panel, part, question, found)
        after.append(device.get(part))
    gains = device.get(gains)[:, table.layout.feature_lanes]
    return device.get(best).view(SPLIT).reshape(-1), device.get(masks)[1:], np.concatenate(after, axis=1), gains


def brute_force_gains(table, rows, values, rules, feature, has_nan):
    """{(threshold, missing goes left): gain}, from the rows themselves."""

    def score(side):
        gradient, hessian = side @ node_values / 1024
        return max(abs(gradient) - rules.lambda_l1, 0) ** 2 / (hessian + rules.lambda_l2)

    bins, last, gains = table.bins[feature][rows], table.num_bins[feature] - 1, {}
    node_values = values[rows]
    unsplit = score(np.ones(len(rows), bool))
    for threshold in range(last):
        for missing_left in (True, False) if has_nan and last > 1 else (not has_nan,):
            left = (bins <= threshold) | (has_nan and missing_left) & (bins == last)
            if min(left.sum(), (~left).sum()) >= rules.min_rows:
                gains[threshold, missing_left] = score(left) + score(~left) - unsplit
    return {key: gain for key, gain in gains.items() if gain > rules.min_gain}


@pytest.mark.parametrize("has_nan", [False, True])
@pytest.mark.parametrize("rules", [NO_RULES, SplitRules(2.0, 5.0, 0.0, 0.0, 1.5, 1e-3, 60)])
def test_the_search_finds_the_best_split_of_a_built_and_a_subtracted_node(device, rules, has_nan):
    table = Table([300] + [40] * 31 + [9] * 20 + [3] * 9 + [2] * 9 + [1], 700, seed=4, has_nan=has_nan)
    values = np.stack([np.random.default_rng(5).integers(-2000, 2000, 700), np.full(700, 1024)], axis=1)
    sides = [np.arange(250), np.arange(250, 700)]
    histograms = np.stack([table.histogram(sides[0], values), table.histogram(np.arange(700), values)])
    searches = [(700, 0.0, 1 / 1024, 1 / 1024, slot, slot - 1, 0, 0, slot + 1, 0, slot) for slot in (0, 1)]
    features = np.array([feature for feature in range(len(table.bits)) if feature % 7 != 3])
    splits, masks, after, feature_gains = search(device, table, histograms, searches, [250], rules, features)

    for split, mask, rows, histogram, line in zip(splits, masks, sides, after, feature_gains, strict=True):
        gains = {feature: brute_force_gains(table, rows, values, rules, feature, has_nan) for feature in features}
        best = max(gain for options in gains.values() for gain in options.values())
        assert split["gain"] == pytest.approx(best, rel=1e-9)
        assert gains[split["feature"]][split["threshold"], split["missing_left"]] == pytest.approx(best, rel=1e-9)
        assert [split["gradient"], split["hessian"], split["rows"]] == [*values[rows].sum(axis=0), len(rows)]
        assert split["left_hessian"] == 1024 * split["left_rows"]
        np.testing.assert_array_equal(mask, table.layout.mask_of([feature for feature in gains if gains[feature]]))
        np.testing.assert_allclose(
            line[features], [max(gains[feature].values(), default=0) for feature in features], 1e-6
        )
        cells = np.concatenate([table.cells(feature) for feature in features])
        np.testing.assert_array_equal(histogram[cells], table.histogram(rows, values)[cells])


@pytest.mark.parametrize("is_root", [False, True])
def test_the_search_gives_the_same_bits_everywhere(device, is_root):
    table = Table([255] * 40 + [15] * 900, 3000, seed=6, zeros=0.3, has_nan=np.arange(940) % 3 == 0)
    random = np.random.default_rng(7)
    values = np.stack([random.integers(-(2**24), 2**24, 3000), random.integers(0, 2**24, 3000)], axis=1)
    subsets = [np.flatnonzero(random.random(3000) < share) for share in (1, 0.5, 0.1, 0.02, 0.001)]
    histograms = np.stack([table.histogram(rows, values) for rows in subsets])
    searches = [(0, 0.01, 2.0**-24, 2.0**-26, slot, -1, slot, 0, slot + 1, is_root, slot % 2) for slot in range(5)]
    arguments = (table, histograms, searches, list(map(len, subsets)), SplitRules(0.1, 0.3, 0.7, 9.0, 0.01, 0.2, 5))
    (splits, masks, _, gains), expected = (search(on, *arguments, np.arange(940)) for on in (device, CpuDevice()))
    assert splits.tolist() == expected[0].tolist()
    assert (splits["feature"] == NO_FEATURE).tolist() == [False] * 4 + [True]
    np.testing.assert_array_equal(masks, expected[1])
    np.testing.assert_array_equal(gains, expected[3])


@pytest.mark.parametrize(
    "limits",
    [
        (-1, -0.02, 0.3, 0.6, 0, 2**64 - 1, 0),
        (0, -np.inf, np.inf, 1.0, 2**63 + 5, 2**63, 0),
        (-1, -np.inf, 0.1, 1.0, 0, 2**64 - 1, 2**63 + 77),
    ],
    ids=["bounds", "some features", "one threshold"],
)
def test_the_search_within_limits_gives_the_same_bits_everywhere(device, limits):
    number, random = np.arange(140), np.random.default_rng(17)
    flags = {"directions": number % 3 - 1, "missing_zero_bin": np.where(number % 5 == 1, number % 4, -1)}
    flags["gain_factors"] = np.take([1, 0.3, 1, 2.5, 0, 1, 0.9], number % 7)
    table = Table([60] * 100 + [4] * 40, 3000, has_nan=number % 5 == 0, categorical=number % 5 == 2, **flags)
    values = np.stack([random.integers(-(2**24), 2**24, 3000), random.integers(0, 2**24, 3000)], axis=1)
    rules = SplitRules(0.1, 0.3, 0.0, 2.0, 0.01, 0.2, 5, min_group_rows=9, is_monotone=1)
    question = (
        table,
        table.histogram(np.arange(3000), values)[None],
        [(0, 0.01, 2.0**-24, 2.0**-24, 0, -1, 0, 0, 1, 0, 0)],
    )
    (split, mask, _, gains), expected, free = (
        search(on, *question, [3000], rules, number, on.empty((1, 32), np.int32), own)
        for on, own in ((device, limits), (CpuDevice(), limits), (CpuDevice(), NO_LIMITS))
    )
    assert split.tolist() == expected[0].tolist()
    np.testing.assert_array_equal(mask, expected[1])
    np.testing.assert_array_equal(gains, expected[3])
    assert (gains <= free[3] * (1 + 1e-6)).all()
    assert 0 < gains.sum() < 0.9 * free[3].sum()
    if limits[0] == 0:
        assert set(np.flatnonzero(gains[0])) < set(ALLOWED_FEATURES)
        np.testing.assert_array_equal(mask, free[1])


def test_ties_go_to_the_lowest_feature_and_the_highest_threshold(device):
    table = Table([20] * 70, 1)
    histograms = np.zeros((1, len(table.panel.cells), 2), np.int64)
    for feature in range(70):
        histograms[0, table.cells(feature)[[2, 9]]] = [[-6, 3], [4, 2]]
    searches = [(0, 0.0, 1.0, 1.0, 0, -1, 0, 0, 1, 0, 0)]
    (split,), *_ = search(device, table, histograms, searches, [5], NO_RULES, np.arange(11, 70))
    assert split.tolist() == (pytest.approx(36 / 3 + 16 / 2 - 4 / 5), -6, 3, 3, -2, 5, 5, 11, 8, 1, 0)


@pytest.mark.parametrize(("feature", "part"), [(0, 0), (45, 1)])
def test_a_flipped_bit_in_a_histogram_is_reported_with_its_feature(device, feature, part):
    table = Table([20] * 70, 300, categorical=np.arange(70) == 45)
    histograms = table.histogram(np.arange(300), np.random.default_rng(13).integers(1, 99, (300, 2)))[None]
    histograms[0, table.cells(feature)[7], part] ^= 1
    searches, categories = [(0, 0.0, 1.0, 1.0, 0, -1, 0, 0, 1, 0, 0)], device.empty((1, 32), np.int32)
    (split,), *_ = search(device, table, histograms, searches, [300], NO_RULES, np.arange(70), categories)
    assert (split["kind"], split["feature"]) == (WRONG_SUMS, feature)


def best_category_set(bins, gradients, num_bins, rules):
    """The gain and the left bins, from rows whose hessians are all 1."""

    def gain_of(chosen, l2):
        sides = [np.isin(bins, chosen), ~np.isin(bins, chosen)]
        children = sum(gradients[side].sum() ** 2 / (side.sum() + l2) for side in sides)
        return children - gradients.sum() ** 2 / (len(bins) + rules.lambda_l2)

    counts, sums = np.bincount(bins, minlength=num_bins), np.bincount(bins, gradients, num_bins)
    if num_bins <= rules.most_one_hot_bins:
        allowed = [bin for bin in range(1, num_bins) if rules.min_rows <= counts[bin] <= len(bins) - rules.min_rows]
        return max([(0, []), *((gain_of([bin], rules.lambda_l2), [bin]) for bin in allowed)], key=lambda pair: pair[0])
    order = [bin for bin in range(1, num_bins) if counts[bin] >= rules.cat_smooth]
    order.sort(key=lambda bin: sums[bin] / (counts[bin] + rules.cat_smooth))
    options = [(0, [])]
    for end in (order, order[::-1]):
        tried = 0
        for size in range(1, min(rules.most_left_categories, (len(order) + 1) // 2) + 1):
            left = counts[end[:size]].sum()
            if left >= max(rules.min_rows, tried + rules.min_group_rows) and len(bins) - left >= rules.min_group_rows:
                options.append((gain_of(end[:size], rules.lambda_l2 + rules.cat_l2), end[:size]))
                tried = left
    return max(options, key=lambda pair: pair[0])


@pytest.mark.parametrize(
    "rules",
    [
        SplitRules(0.0, 1.0, 0.0, 0.0, 0.0, 1e-3, 5, 10.0, 3.0, 32, 4, 20),
        SplitRules(0.0, 0.0, 0.0, 0.0, 0.0, 1e-3, 1, 0.0, 1.0, 70, 9, 1),
    ],
)
def test_the_search_finds_the_best_categories_even_among_equal_ones(device, rules):
    table = Table([2500, 300, 257] + [40] * 29 + [9] * 9 + [4] * 5 + [2] * 3, 8000, seed=14, categorical=True)
    gradients = np.random.default_rng(15).integers(-1, 2, 8000)  # so coarse that many categories tie
    histograms = table.histogram(np.arange(8000), 1024 * np.stack([gradients, np.ones(8000, int)], axis=1))[None]
    searches = [(0, 0.0, 1 / 1024, 1 / 1024, 0, -1, 0, 0, 1, 0, 0)]
    expected = [
        best_category_set(bins, gradients, count, rules) for bins, count in zip(table.bins, table.num_bins, strict=True)
    ]
    kinds = set()
    for features in (
        np.arange(49),
        np.arange(1, 49),
        [2, 40],
        np.arange(3, 49),
        [5, 6],
        [7],
        np.arange(33, 49),
        [42, 47],
    ):
        categories = device.empty((1, 70), np.int32)
        (split,), (mask,), _, gains = search(
            device, table, histograms, searches, [8000], rules, np.array(features), categories
        )
        winner = max(features, key=lambda feature: expected[feature][0])
        listed = (
            [split["threshold"]] if split["kind"] == ONE_CATEGORY else device.get(categories)[0, : split["threshold"]]
        )
        assert (split["feature"], split["gain"], list(listed)) == (
            winner,
            pytest.approx(expected[winner][0]),
            expected[winner][1],
        )
        np.testing.assert_allclose(gains[0, features], [expected[feature][0] for feature in features], 1e-5)
        np.testing.assert_array_equal(
            mask, table.layout.mask_of([feature for feature in features if expected[feature][1]])
        )
        kinds.add(split["kind"])
    assert kinds == {ONE_CATEGORY, LOWEST_CATEGORIES, HIGHEST_CATEGORIES}


SPARSE_SEARCHES = {
    "plain": {},
    "NaN": {"has_nan": True},
    "zero as missing": {"missing_zero_bin": np.arange(150) % 2},
    "monotone": {"directions": np.arange(150) % 3 - 1},
    "categories": {"categorical": True},
    "mixed": {"has_nan": np.arange(150) % 3 == 0, "categorical": np.arange(150) % 3 == 1},
}


@pytest.mark.parametrize("dense_every", [4, 1000], ids=["some dense", "none dense"])
@pytest.mark.parametrize("case", SPARSE_SEARCHES)
def test_sparse_features_give_the_bits_of_their_dense_twins(device, case, dense_every):
    """Slot 0 is built, and slot 1 holds its parent: as an earlier search left it, with the omitted bins filled in."""
    dense = Table([700, 300] + [200] * 40 + [16] * 40 + [4] * 38 + [2] * 30, 2000, zeros=0.5, **SPARSE_SEARCHES[case])
    number, random = np.arange(150), np.random.default_rng(18)
    omitted = np.choose(number % 3, [0, dense.num_bins - 1, dense.num_bins // 2])
    sparse = dense.as_sparse(np.where(number % dense_every == dense_every - 1, -1, omitted))
    values = np.stack([random.integers(-(2**24), 2**24, 2000), random.integers(1, 2**24, 2000)], axis=1)
    nodes = [np.arange(700), np.arange(2000)]
    dense.totals = sparse.totals = np.stack([values[rows].sum(axis=0) for rows in nodes])
    searches = [(2000, 0.01, 2.0**-24, 2.0**-24, slot, slot - 1, 0, 0, slot + 1, 0, slot) for slot in (0, 1)]
    rules = SplitRules(0.1, 0.3, 0.0, 2.0, 0.01, 0.2, 5, 1.0, 1.0, 32, 4, 3, is_monotone=int(case == "monotone"))

    def answers(on, table, features, is_parent_filled):
        histograms = np.stack([table.histogram(rows, values) for rows in nodes])
        for feature in number if is_parent_filled else ():
            histograms[1, table.cells(feature)] = whole_parent[dense.cells(feature)]
        categories = on.zeros((2, 32), np.int32)
        splits, masks, after, gains = search(on, table, histograms, searches, [700], rules, features, categories)
        is_useful = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, table.layout.feature_lanes]
        sizes = splits["threshold"] * np.isin(splits["kind"], (LOWEST_CATEGORIES, HIGHEST_CATEGORIES))
        lists = [line[:size].tolist() for line, size in zip(on.get(categories), sizes, strict=True)]
        cells = np.concatenate([table.cells(feature) for feature in features])
        return splits.tolist(), lists, is_useful.tolist(), gains.tolist(), after[:, cells].tolist()

    whole_parent = dense.histogram(nodes[1], values)
    for index, features in enumerate([number, number[number % 7 != 3], [1], [44, 45], [100], number[125:]]):
        expected = answers(CpuDevice(), dense, np.array(features), False)
        assert index > 0 or all(split[0] > 0 for split in expected[0])
        assert answers(device, sparse, np.array(features), index % 2) == expected

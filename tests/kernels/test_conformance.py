"""Every kernel, on every device, against plain NumPy or hand-worked values."""

import functools
import itertools

import numpy as np
import pytest
import xxhash

from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import (
    BUCKET,
    HIGHEST_CATEGORIES,
    KEY_BUCKET,
    KEY_RANGE,
    LOWEST_CATEGORIES,
    MOST_RANKED_ROWS,
    MOVE,
    NO_FEATURE,
    NODE_SEARCH,
    ONE_CATEGORY,
    ROUTE,
    SPLIT,
    WRONG_SUMS,
    Bag,
    BestSplits,
    LeafTotals,
    Loss,
    LossRules,
    Moves,
    RankRules,
    Routes,
    RowDraw,
    RowInputs,
    Searches,
    Thinning,
    TreeTables,
    Weighing,
    no_splits,
)
from oocgbm_kernels.rules import SplitRules

NO_RULES = SplitRules(0.0, 0.0, 0.0, 0.0, 0.0, 1e-3, 1)
NO_LIMITS = (-1, -np.inf, np.inf, 1.0, 0, 2**64 - 1, 0)
ALLOWED_FEATURES = np.arange(1, 49, 2)


@pytest.fixture(params=["cpu-1", "cpu-3", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-48"))])
def device(request, monkeypatch):
    kind, _, number = request.param.partition("-")
    if kind == "cuda":
        monkeypatch.setenv(SHARED_MEMORY_VARIABLE, number)
    device = CpuDevice(int(number)) if kind == "cpu" else CudaDevice()
    if request.param == "cuda-48":
        assert device.histogram_columns == 16
    with device.activate():
        yield device


def page_of(device, strips):
    locations = np.concatenate([device.locate(strip, np.zeros(1, np.int64)) for strip in strips])
    return device.page(locations, np.arange(len(strips), dtype=np.int32), len(strips[0]))


class Table:
    """Random bins, packed by hand."""

    def __init__(self, num_bins, rows, seed=0, zeros=0.0, has_nan=False, categorical=False, **flags):
        random = np.random.default_rng(seed)
        self.num_bins, self.rows = np.array(sorted(num_bins, reverse=True)), rows
        self.bits = np.array([next(bits for bits in (1, 2, 4, 8, 16) if count <= 1 << bits) for count in self.num_bins])
        self.bins = (random.integers(0, self.num_bins, (rows, len(self.bits))) * (random.random((rows, 1)) >= zeros)).T
        places, place = [], 0
        for index, bits in enumerate(self.bits):
            place += -place % 8 if bits != self.bits[index - 1] else 0
            places.append(place)
            place += bits
        self.places = np.array(places)
        row_bytes = -(-place // 32) * 4
        packed = np.zeros((rows, row_bytes + 1), np.uint8)
        for bins, place in zip(self.bins, places, strict=True):
            packed[:, place // 8] |= (bins << place % 8 & 255).astype(np.uint8)
            packed[:, place // 8 + 1] |= (bins >> 8).astype(np.uint8)
        self.strips = [packed[:, start : min(start + 32, row_bytes)].copy() for start in range(0, row_bytes, 32)]
        self.layout = HistogramLayout.create(
            group_widths=np.array([strip.shape[1] for strip in self.strips]),
            byte_offset=self.places // 8,
            bit_shift=self.places % 8,
            bits=self.bits,
            num_bins=self.num_bins,
            has_nan_bin=np.broadcast_to(has_nan, self.bits.shape),
            first_bin_is_commonest=np.arange(len(self.bits)) % 2 == 1,
            is_categorical=categorical,
            **flags,
        )
        self.panel = self.layout.panel(range(len(self.strips)))

    def page(self, device):
        self.on_device = [device.put(strip) for strip in self.strips]
        return page_of(device, self.on_device)

    def cells(self, feature):
        place = self.layout.feature_lanes[feature]
        first = self.layout.tables.band_cells[place // 32] + self.layout.tables.lanes.reshape(-1)[place]["first_cell"]
        return first + 32 * np.arange(self.num_bins[feature])

    def histogram(self, rows, values):
        cells = np.zeros((len(self.panel.cells), 2), np.int64)
        for feature, bins in enumerate(self.bins):
            np.add.at(cells, self.cells(feature)[bins[rows]], values[rows])
        return cells


def word_sums(array):
    return np.ascontiguousarray(array).view(np.uint32).reshape(len(array), -1).sum(axis=1, dtype=np.int64)


def sums_of(device, array):
    return device.put(word_sums(array))


def assert_sums(device, sums, array):
    np.testing.assert_array_equal(device.get(sums), word_sums(device.get(array)))


def gradients_on(device, loss, shape, class_weights, scores, labels, weights, selected):
    gradients = device.empty((len(scores), len(labels), 2), np.float32)
    counts = device.zeros((len(scores), 2, 256), np.int64)
    *inputs, selected = (None if array is None else device.put(array) for array in (scores, labels, weights, selected))
    rules = LossRules(loss, shape, device.put(class_weights))
    device.kernels.compute_gradients(
        rules, RowInputs(*inputs), selected, gradients, sums := device.zeros(len(scores), np.int64)
    )
    assert_sums(device, sums, gradients)
    device.kernels.count_exponents(gradients, counts)
    return device.get(gradients), device.get(counts)


def derivatives(loss, shape, f, y, class_weights):
    is_class, one = (np.arange(3)[:, None] == y) if len(f) > 1 else y > 0, np.ones_like(f - y)
    if loss == Loss.SOFTMAX:
        p = np.exp(f - f.max(axis=0))
        p /= p.sum(axis=0)
        return [p - is_class, 1.5 * p * (1 - p) * one]
    if loss in (Loss.LOGISTIC, Loss.CROSS_ENTROPY):
        if loss == Loss.CROSS_ENTROPY:
            shape, is_class, class_weights = 1, y, np.ones((1, 2))
        p, weights = 0.5 + 0.5 * np.tanh(shape * f / 2), np.where(is_class, class_weights[:, 1:], class_weights[:, :1])
        return [weights * shape * (p - is_class), weights * shape**2 * p * (1 - p)]
    low, high = (lambda: y * np.exp((1 - shape) * f)), (lambda: np.exp((2 - shape) * f))
    return {
        Loss.SQUARED: lambda: [f - y, one],
        Loss.ABSOLUTE: lambda: [np.sign(f - y), one],
        Loss.HUBER: lambda: [np.clip(f - y, -shape, shape), one],
        Loss.FAIR: lambda: [shape * (f - y) / (abs(f - y) + shape), shape**2 / (abs(f - y) + shape) ** 2],
        Loss.QUANTILE: lambda: [(f >= y) - shape, one],
        Loss.RELATIVE: lambda: [np.sign(f - y) / np.maximum(y, 1), one],
        Loss.POISSON: lambda: [np.exp(f) - y, np.exp(f + shape) * one],
        Loss.GAMMA: lambda: [1 - y / np.exp(f), y / np.exp(f)],
        Loss.TWEEDIE: lambda: [high() - low(), (2 - shape) * high() - (1 - shape) * low()],
    }[loss]()


# The losses with one score share the code that reads weights and scores, so one of them stands for all there.
LOSSES_WITH_OWN_CODE = [(Loss.SQUARED, 1), (Loss.LOGISTIC, 1), (Loss.LOGISTIC, 3), (Loss.SOFTMAX, 3)]
GRADIENT_CASES = [
    *((loss, classes, form) for loss, classes in LOSSES_WITH_OWN_CODE for form in ("plain", "weighted", "one score")),
    *((loss, 1, "plain") for loss in Loss if loss > Loss.SOFTMAX),
]


@pytest.mark.parametrize(("loss", "classes", "form"), GRADIENT_CASES)
def test_gradients_follow_the_formulas_and_are_the_same_bits_everywhere(device, loss, classes, form):
    random, rows, weighted = np.random.default_rng(1), 100_003, form == "weighted"
    shape, class_weights = 0.3 if loss == Loss.QUANTILE else 1.4, random.uniform(0.5, 3, (classes, 2))
    scores = random.normal(0, 4, (classes, rows))
    scores[0, :6] = np.array([-1000, 1000, -95, 95, -60, 0]) / (20 if Loss.POISSON <= loss <= Loss.TWEEDIE else 1)
    scores = scores[:, 7:8].copy() if form == "one score" else scores
    labels = random.integers(0, 3, rows) / (2 if loss == Loss.CROSS_ENTROPY else 1)
    weights, selected = (random.random(rows), (random.random(rows) < 0.9).view(np.uint8)) if weighted else (None, None)
    arguments = (loss, shape, class_weights, scores, labels, weights, selected)
    gradients, counts = gradients_on(device, *arguments)

    expected = np.stack(derivatives(loss, shape, scores, labels, class_weights), axis=-1)
    expected *= (weights * selected)[:, None] if weighted else 1
    np.testing.assert_allclose(gradients, expected, rtol=1e-7, atol=1e-14)
    assert gradients.tobytes() == gradients_on(CpuDevice(), *arguments)[0].tobytes()
    exponents = np.where(gradients == 0, 0, np.frexp(gradients)[1] + 126)
    assert counts.tolist() == [[np.bincount(part, minlength=256).tolist() for part in tree.T] for tree in exponents]


def pair_by_pair(rules, scores, labels):
    """Lambdarank's gradients and hessians for one query."""
    ranks, gains = np.argsort(np.argsort(-scores, kind="stable")), rules.gains[labels.astype(int)]
    ideal = (np.sort(gains)[::-1] * rules.discounts[: len(gains)])[: rules.top].sum()
    counts = (labels[:, None] > labels) & (np.minimum.outer(ranks, ranks) < rules.top)
    lead, discounts = scores[:, None] - scores, rules.discounts[ranks]
    change = counts * (gains[:, None] - gains) * np.abs(discounts[:, None] - discounts) / (ideal or 1)
    change /= 0.01 + np.abs(lead) if rules.is_normalised and np.ptp(scores) else 1
    doubt = 1 / (1 + np.exp(rules.sigmoid * lead))
    pulls, curvatures = rules.sigmoid * change * doubt, rules.sigmoid**2 * change * doubt * (1 - doubt)
    scale = np.log2(1 + 2 * pulls.sum()) / (2 * pulls.sum()) if rules.is_normalised and pulls.any() else 1
    return scale * np.column_stack([pulls.sum(0) - pulls.sum(1), curvatures.sum(0) + curvatures.sum(1)])


@pytest.mark.parametrize(
    ("top", "is_normalised", "has_scores"), [(30, True, True), (70, False, True), (3, True, False)]
)
def test_ranking_gradients_follow_the_pairs_and_are_the_same_bits_everywhere(device, top, is_normalised, has_scores):
    random = np.random.default_rng(top)
    sizes = np.array([1, 2, 31, 32, 33, 64, 700, MOST_RANKED_ROWS, *random.integers(1, 90, 300)])
    starts, rows = 5 + np.cumsum([0, *sizes]), sizes.sum() + 9
    scores = np.round(random.normal(size=(1, rows)), 2) if has_scores else np.zeros((1, 1))
    labels, weights = random.choice([0.0, 0, 0, 1, 2, 7, 12], rows), random.uniform(0.5, 2, rows)
    labels[starts[20] : starts[21]] = 2
    selected = np.pad(np.repeat(np.arange(len(sizes)) % 10 != 9, sizes), (5, 4)).view(np.uint8)
    rules = RankRules(2.0 ** np.arange(13) - 1, 1 / np.log2(2 + np.arange(MOST_RANKED_ROWS)), top, 1.3, is_normalised)

    def gradients_of(on):
        gradients = on.zeros((1, rows, 2), np.float32)
        placed = rules._replace(gains=on.put(rules.gains), discounts=on.put(rules.discounts))
        inputs = RowInputs(*map(on.put, (scores, labels, weights)))
        on.kernels.rank_gradients(placed, inputs, on.put(selected), on.put(starts), gradients)
        return on.get(gradients)[0]

    gradients = gradients_of(device)
    assert gradients.tobytes() == gradients_of(CpuDevice()).tobytes()
    assert not gradients[selected == 0].any()
    for query in map(slice, np.delete(starts[:-1], 7), np.delete(starts[1:], 7)):
        expected = pair_by_pair(rules, np.broadcast_to(scores[0], rows)[query], labels[query])
        np.testing.assert_allclose(gradients[query], expected * (weights * selected)[query, None], rtol=2e-4, atol=2e-5)


def key_of(value):
    """The key of a value that is not negative."""
    return int(np.float64(value).view(np.int64))


def counted_keys(device, count, groups):
    """Each group's buckets for [1, 2) and [2, 4): their weights, and their lowest and highest values."""
    table = device.kernels.new_key_table(groups, 2)
    count(device.put(np.array([(key_of(1), key_of(4) - 1, 52)] * groups, KEY_RANGE)), table)
    copies = device.get(table).view(KEY_BUCKET).reshape(-1, groups, 2)
    bounds = copies["lowest"].min(axis=0), copies["highest"].max(axis=0)
    return [copies["weight"].sum(axis=0).tolist(), *(keys.view(np.float64).tolist() for keys in bounds)]


def test_residuals_in_the_bag_and_in_range_are_counted_by_leaf(device):
    nodes, node_leaves = np.array([2, 2, 2, 3, 2, 4, 4, 4], np.int32), np.array([0, 1, 0], np.int32)
    residuals, weights = np.array([1, 1.5, 3, 1.25, 4, 1.75, 2, -2]), np.arange(1.0, 9.0)
    inputs = RowInputs(*map(device.put, (np.full((1, 8), 10.0), 10 + residuals, weights)))
    rows = (device.put(nodes), device.put(node_leaves), inputs, 0, Weighing(False, 2.0))
    counted = counted_keys(device, functools.partial(device.kernels.count_residuals, *rows), 2)
    assert counted == [[[12, 14], [6, 6]], [[1.75, 2], [1, 3]], [[1.75, 2], [1.5, 3]]]


def test_gradient_sizes_of_selected_rows_are_summed_over_the_classes_and_counted(device):
    gradients = np.ones((2, 5, 2), np.float32)
    gradients[:, :, 0] = [[1, -1, 2, 1, 8], [0, 0.5, -1, 1, 0]]
    rows = (device.put(gradients), device.put(np.array([1, 1, 1, 0, 1], np.uint8)))
    counted = counted_keys(device, functools.partial(device.kernels.count_sizes, *rows), 1)
    assert counted == [[[2, 1]], [[1, 3]], [[1.5, 3]]]


def test_thinning_keeps_large_gradients_and_draws_the_rest_by_label(device):
    random, rows = np.random.default_rng(16), 120_000
    before, labels = random.normal(size=(2, rows, 2)).astype(np.float32), random.integers(0, 2, rows).astype(float)
    is_large = np.abs(before.astype(float).prod(axis=2)).sum(axis=0) >= 2.5
    gradients, nodes, scales = device.put(before.copy()), device.empty((2, rows), np.int32), np.ones((2, 2), np.float32)

    def in_bag(bag, gradients):
        totals, sums = device.zeros((2, 2), np.int64), device.zeros(2, np.int64)
        device.kernels.start_trees(nodes, RowDraw(7, None, bag), gradients, device.put(scales), totals, sums)
        return device.get(nodes)[1] == 0

    drawn = np.where(labels > 0, *(in_bag(Bag(99, threshold), gradients) for threshold in (3 << 30, 1 << 30)))
    device.kernels.thin_rows(gradients, device.put(labels), 7, 99, Thinning(1 << 30, 3 << 30, 2.5, 4.0))
    np.testing.assert_array_equal(device.get(gradients), before * np.where(is_large, 1, 4 * drawn)[:, None])
    np.testing.assert_array_equal(in_bag(Bag(), gradients), is_large | drawn)


def test_the_bag_is_splitmix64_of_the_global_row(device):
    def splitmix(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    first_row, bag = 5_000_000_000, Bag(2**63 + 12345, int(0.3 * 2**32))
    nodes = device.empty((2, 60_000), np.int32)
    gradients = np.random.default_rng(0).normal(size=(2, 60_000, 2)).astype(np.float32)
    scales = np.array([[2.0**40, 2.0**3], [2.0**20, 2.0**24]], np.float32)

    def start_trees(*drawing):
        totals, sums = device.put(np.ones((2, 2), np.int64)), device.zeros(2, np.int64)
        device.kernels.start_trees(nodes, RowDraw(*drawing), device.put(gradients), device.put(scales), totals, sums)
        assert_sums(device, sums, nodes)
        terms = np.rint(gradients.astype(float) * scales[:, None]).astype(np.int64)
        np.testing.assert_array_equal(device.get(totals), 1 + (terms * (device.get(nodes) == 0)[..., None]).sum(axis=1))

    start_trees(first_row, None, bag)
    draws = [splitmix((bag.key + (first_row + row) * 0x9E3779B97F4A7C15) % 2**64) >> 32 for row in range(60_000)]
    assert device.get(nodes).tolist() == [[int(draw >= bag.threshold) for draw in draws]] * 2
    selected = np.arange(60_000) % 3 > 0
    row_numbers = device.put(first_row + np.arange(60_000)[::-1])
    start_trees(row_numbers, device.put(selected.view(np.uint8)), bag)
    assert (device.get(nodes) == (np.array(draws[::-1]) >= bag.threshold) | ~selected).all()
    start_trees(first_row, None, Bag())
    assert not device.get(nodes).any()


def random_routes(table, trees, random):
    """Trees of five splits, by threshold, with and without a missing bin, and by set. Also who goes left at each."""
    routes, sets, goes_left = np.zeros((trees, 15), ROUTE), [0], {}
    features = itertools.cycle([0, 37, 33, 31, 1, 35, 36, 5, 32, 34, 2])
    for tree, node in itertools.product(range(trees), (0, 1, 3, 4, 6)):
        feature = next(features)
        bins, last_bin, group = table.bins[feature], table.num_bins[feature] - 1, table.places[feature] // 256
        place = (group, table.strips[group].shape[1], table.places[feature] % 256, table.bits[feature])
        if (tree + node) % 3 == 0:
            chosen = np.unique(random.integers(0, last_bin + 1, last_bin // 2 + 1))
            routes[tree, node] = (2 * node + 1, *place, 7, -1, len(sets))
            goes_left[tree, node], sets = np.isin(bins, chosen), [*sets, len(chosen), *chosen]
        else:
            flipped_bin = last_bin if node % 2 else 0 if node == 4 else -1
            routes[tree, node] = (2 * node + 1, *place, last_bin // 2, flipped_bin, 0)
            goes_left[tree, node] = (bins <= last_bin // 2) ^ (bins == flipped_bin)
    return routes, np.array(sets, np.int32), goes_left


def descend(nodes, goes_left):
    for (tree, node), left in goes_left.items():
        nodes[tree] = np.where(nodes[tree] == node, 2 * node + 2 - left, nodes[tree])
    return nodes


ROUTED_BINS = [1000, 300] + [200] * 30 + [16, 9, 4, 3, 2, 2]


def test_rows_go_down_as_far_as_the_routes_reach(device):
    table, random = Table(ROUTED_BINS, 70_001), np.random.default_rng(2)
    routes, sets, goes_left = random_routes(table, 2, random)
    nodes = random.integers(0, 6, (2, table.rows)).astype(np.int32)
    expected = 2 * descend(nodes >> 1, goes_left) + (nodes & 1)
    moved, sums = device.put(nodes), sums_of(device, nodes)
    device.kernels.route_rows(table.page(device), Routes(device.put(routes), device.put(sets)), moved, sums)
    assert_sums(device, sums, moved)
    np.testing.assert_array_equal(device.get(moved), expected)


def test_finished_trees_add_their_leaves_in_order(device):
    table, random = Table(ROUTED_BINS, 9_001), np.random.default_rng(12)
    routes, sets, goes_left = random_routes(table, 6, random)
    values, before = (
        random.normal(size=(6, 15)) * 10.0 ** random.integers(-9, 9, (6, 1)),
        random.normal(size=(2, 9_010)),
    )
    expected, leaves = before.copy(), descend(np.zeros((6, table.rows), int), goes_left)
    for tree in range(6):
        expected[tree % 2, 4:-5] += values[tree, leaves[tree]]
    roots = 15 * np.arange(6, dtype=np.int32)
    routes["left_child"] += roots[:, None] * (routes["left_child"] > 0)
    scores, tables = device.put(before), Routes(device.put(routes.reshape(-1)), device.put(sets))
    sums = sums_of(device, before)
    trees = TreeTables(tables, device.put(roots.reshape(3, 2)), device.put(values.reshape(-1)))
    device.kernels.add_trees(table.page(device), trees, scores, 4, sums)
    assert_sums(device, sums, scores)
    np.testing.assert_array_equal(device.get(scores), expected)


HISTOGRAM_CASES = {
    "whole groups": {"num_bins": [256] * 64, "rows": 30_000},
    "few bins": {"num_bins": [63] * 32 + [17] * 8, "rows": 9_000},
    "packed": {"num_bins": [200] * 5 + [15] * 71 + [4] * 61 + [2] * 77, "rows": 9_000},
    "16 bits": {"num_bins": [5000, 1023, 257] + [255] * 30 + [3] * 5, "rows": 5_000},
    "one row": {"num_bins": [255] * 33 + [15] * 3, "rows": 1},
    "tiny nodes": {"num_bins": [255] * 32 + [15] * 9, "rows": 120},
    "sums that wrap": {"num_bins": [255] * 33 + [15] * 70, "rows": 40_000, "zeros": 0.9, "size": 2.0**29},
    "outliers": {"num_bins": [255] * 33 + [15] * 70, "rows": 9_000, "outliers": True},
    "many nodes": {"num_bins": [9] * 66, "rows": 70_000, "nodes": 1500},
    **{f"narrow group of {width}": {"num_bins": [256] * width, "rows": 20_000} for width in range(4, 32, 4)},
}


@pytest.mark.parametrize("case", HISTOGRAM_CASES)
def test_histograms_are_exact(device, case):
    options = dict(HISTOGRAM_CASES[case])
    size, outliers, node_count = options.pop("size", 2.0**22), options.pop("outliers", False), options.pop("nodes", 4)
    table, random, kernels = Table(**options), np.random.default_rng(3), device.kernels
    gradients = np.stack([random.uniform(-1, 1, (2, table.rows)), random.random((2, table.rows))], -1).astype(
        np.float32
    )
    gradients[1, :, 0] = -np.abs(gradients[1, :, 0])
    if outliers:
        gradients[random.random(gradients.shape) < 0.01] *= 1e7
    nodes = 2 * random.integers(0, node_count, (2, table.rows)) + (random.random((2, table.rows)) < 0.2)
    nodes[0, 0] = 0
    # The second node of each tree is not built, and the last bucket has no rows.
    built = [(tree, node) for tree in range(2) for node in range(node_count) if node != 1] + [(1, node_count)]
    node_buckets, buckets = np.full((2, node_count + 1), -1, np.int32), np.zeros(len(built), BUCKET)
    for index, (tree, node) in enumerate(built):
        node_buckets[tree, node] = index
        buckets[index] = (len(built) - index, size * (tree + 1), 2 * size)

    lists, on_device = kernels.new_row_lists(nodes.size, len(built)), device.put(buckets)
    bucket_rows = device.put(np.full(len(built), 7))
    histograms = device.put(np.full((len(built) + 1, len(table.panel.cells), 2), 99))
    state = device.put(nodes.astype(np.int32)), device.put(gradients)
    kernels.list_rows(*state, device.put(node_buckets), on_device, lists, bucket_rows)
    kernels.clear_histograms(on_device, table.panel, histograms)
    kernels.build_histograms(
        table.page(device), table.layout.placed(device.put), lists, on_device, table.panel, histograms
    )

    histograms = device.get(histograms)
    assert (histograms[0] == 99).all()
    assert device.get(bucket_rows).tolist() == [7 + np.sum(nodes[tree] == 2 * node) for tree, node in built]
    used = np.concatenate([table.cells(feature) for feature in range(len(table.bits))])
    for (tree, node), (slot, *scales) in list(zip(built, buckets.tolist(), strict=True))[:: 1 + len(built) // 20]:
        values = np.rint(gradients[tree].astype(float) * scales).astype(np.int64)
        expected = table.histogram(np.flatnonzero(nodes[tree] == 2 * node), values)
        np.testing.assert_array_equal(histograms[slot, used], expected[used])


def search(device, table, histograms, searches, bucket_rows, rules, features, categories=None, limits=NO_LIMITS):
    """Two panels in turn. Returns the splits, the masks, the histograms afterwards, and two lines of gains.

    The searches come without their totals, which are those of the last feature.
    """
    totals = histograms[:, table.cells(-1)].sum(axis=1)
    searches = [
        (fields[0], *(totals[fields[4]] - (fields[5] >= 0) * totals[fields[5]]), *fields[1:], *limits)
        for fields in searches
    ]
    masks = np.zeros((1 + len(searches), table.layout.bands), np.uint32)
    masks[0] = table.layout.mask_of(features)
    masks, best, after = device.put(masks), device.put(no_splits(len(searches))), []
    gains = device.zeros((2, table.layout.bands * 32), np.float32)
    for groups in filter(None, (range(1), range(1, len(table.strips)))):
        panel = table.layout.panel(groups)
        part = device.put(histograms[:, panel.cells.start : panel.cells.stop].copy())
        steering = device.put(np.array(searches, NODE_SEARCH)), device.put(np.array(bucket_rows))
        question = Searches(*steering, rules, masks, device.put(table.layout.mask_of(ALLOWED_FEATURES)[None]))
        found = BestSplits(best, categories, gains)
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


@pytest.mark.parametrize("leaves", [1, 31, 2444, 2457, 5000])
def test_leaf_totals_and_score_updates(device, leaves):
    random, rows = np.random.default_rng(8), 100_001
    nodes = random.integers(0, 4 * leaves, (2, rows)).astype(np.int32)
    gradients = random.normal(size=(2, rows, 2)).astype(np.float32)
    node_leaves = random.integers(0, leaves, (2, 2 * leaves)).astype(np.int32)
    scales = np.array([[2.0**40, 2.0**10], [2.0**31, 2.0**42]], np.float32)
    totals = device.put(np.ones((2, leaves, 3), np.int64))
    spent = sums_of(device, gradients) if leaves > 1 else None
    by_leaf = LeafTotals(device.put(node_leaves), device.put(scales), totals)
    device.kernels.sum_leaves(device.put(nodes), device.put(gradients), by_leaf, spent)
    assert spent is None or not device.get(spent).any()
    expected = np.ones((2, leaves, 3), np.int64)
    for tree in range(2):
        terms = np.column_stack([np.rint(gradients[tree].astype(float) * scales[tree]), np.ones(rows)]).astype(np.int64)
        in_bag = nodes[tree] % 2 == 0
        np.add.at(expected[tree], node_leaves[tree, nodes[tree, in_bag] // 2], terms[in_bag])
    np.testing.assert_array_equal(device.get(totals), expected)

    values, before = random.normal(size=(2, 2 * leaves)), random.normal(size=(2, rows))
    scores, spent, sums = device.put(before.copy()), sums_of(device, nodes), sums_of(device, before)
    device.kernels.add_leaf_values(device.put(nodes), device.put(values), scores, spent, sums)
    assert not device.get(spent).any()
    assert_sums(device, sums, scores)
    np.testing.assert_array_equal(device.get(scores), before + np.take_along_axis(values, nodes // 2, axis=1))


def test_inner_histograms_are_the_sums_of_their_children(device):
    panel, random = Table([200] * 300, 1).panel, np.random.default_rng(9)
    before = random.integers(-(2**50), 2**50, (5, len(panel.cells) + 7, 2))
    histograms, rows = device.put(before.copy()), device.put(np.array([1, 20, 300, -1, -1]))
    device.kernels.add_histograms(device.put(np.array([[4, 0, 2], [3, 1, 4]], np.int32)), panel, histograms, rows)
    before[4, :-7], before[3, :-7] = before[[0, 2], :-7].sum(axis=0), before[:3, :-7].sum(axis=0)
    np.testing.assert_array_equal(device.get(histograms), before)
    assert device.get(rows).tolist() == [1, 20, 300, 321, 301]


@pytest.mark.parametrize("listed", [False, True])
def test_copied_bits_land_in_their_place_and_leave_the_rest(device, listed):
    random, rows = np.random.default_rng(10), 30_000
    sources = [random.integers(0, 256, (2 * rows, width), np.uint8) for width in (32, 12)]
    targets = [random.integers(0, 256, (rows + 9, width), np.uint8) for width in (8, 32)]
    places = [(1, 64, 32, 0, 0), (0, 240, 16, 0, 32), (0, 13, 1, 0, 63), (1, 4, 4, 1, 100), (0, 130, 2, 1, 106)]
    table = [
        (s, sources[s].shape[1], s_bit, bits, t, targets[t].shape[1], t_bit) for s, s_bit, bits, t, t_bit in places
    ]
    chosen = np.sort(random.choice(2 * rows, rows, replace=False)).astype(np.int32) if listed else np.arange(rows)
    source_bits, expected = (
        [np.unpackbits(strip, 1, bitorder="little") for strip in side] for side in (sources, targets)
    )
    for source, source_bit, bits, target, target_bit in places:
        expected[target][5:-4, target_bit : target_bit + bits] = source_bits[source][
            chosen, source_bit : source_bit + bits
        ]

    sources, targets = ([device.put(strip) for strip in side] for side in (sources, targets))
    source, target = page_of(device, sources), page_of(device, targets)
    moves = Moves(device.put(np.array(table, MOVE)), device.put(np.array([0, 1, 3, 5], np.int32)))
    device.kernels.copy_bits(source, device.put(chosen) if listed else rows, moves, target, 5)
    for strip, bits in zip(targets, expected, strict=True):
        np.testing.assert_array_equal(np.unpackbits(device.get(strip), 1, bitorder="little"), bits)


@pytest.mark.parametrize("shape", [(1, 1), (3, 700_001), (5000, 7)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_word_sums_are_added_subtracted_and_compared(device, shape, dtype):
    words = np.random.default_rng(13).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    sums, expected = words.sum(axis=1, dtype=np.int64), np.arange(len(words))
    totals = device.put(np.full(len(words), 9))
    device.kernels.add_word_sums(device.put(words), -1, None, totals)
    np.testing.assert_array_equal(device.get(totals), 9 - sums)
    device.kernels.add_word_sums(device.put(words), 1, device.put(expected), totals)
    np.testing.assert_array_equal(device.get(totals), 9 - expected)


def test_checksums_are_xxh3(device):
    content = np.random.default_rng(11).integers(0, 256, 3_000_000, np.uint8)
    sizes = [244, 256, 260, 1020, 1024, 1028, 1088, 2048, 131_072, 131_076, 132_096, 2_999_000]
    checksums = device.kernels.checksum_strips(device.put(content), 4 * np.arange(len(sizes)), np.array(sizes))
    expected = [xxhash.xxh3_64_intdigest(content[4 * index :][:size]) for index, size in enumerate(sizes)]
    assert checksums.tolist() == expected

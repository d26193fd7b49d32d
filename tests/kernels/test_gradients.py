"""The kernels that compute, count and sample gradients."""

import functools
import itertools

import numpy as np
import pytest

from kernel_samples import assert_sums
from oocgbm.params.lightgbm_random import short_draws
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.records import (
    KEY_BUCKET,
    KEY_RANGE,
    MOST_RANKED_ROWS,
    Bag,
    Loss,
    LossRules,
    PositionBias,
    RankRules,
    RowDraw,
    RowInputs,
    Thinning,
    Weighing,
)


def gradients_on(device, loss, shape, class_weights, scores, labels, weights, selected, takes_root=False):
    gradients = device.empty((len(scores), len(labels), 2), np.float32)
    counts = device.zeros((len(scores), 2, 257), np.int64)
    *inputs, selected = (None if array is None else device.put(array) for array in (scores, labels, weights, selected))
    rules = LossRules(loss, shape, device.put(class_weights), takes_root)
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
    *((loss, 1, "plain") for loss in Loss if Loss.SOFTMAX < loss < Loss.INTENSITY),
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
    by_exponent = [[np.bincount(part, minlength=256).tolist() for part in tree.T] for tree in exponents]
    assert counts[..., :256].tolist() == by_exponent
    assert counts[..., 256].tolist() == np.abs(gradients).max(axis=1).view(np.uint32).tolist()


def test_gradients_of_roots_are_those_of_the_signed_roots(device):
    scores, labels = np.random.default_rng(2).normal(0, 9, (2, 1, 5000))
    rules, roots = (Loss.RELATIVE, 0.0, np.ones((1, 2)), scores), np.sign(labels[0]) * np.abs(labels[0]) ** 0.5
    expected = gradients_on(CpuDevice(), *rules, roots, None, None)[0]
    assert gradients_on(device, *rules, labels[0], None, None, True)[0].tobytes() == expected.tobytes()


def test_the_intensity_loss_has_the_derivatives_of_its_cross_entropy_and_stays_finite(device):
    random, rows, step = np.random.default_rng(3), 20_000, 1e-3
    scores, labels, exposures = random.normal(0, 4, (1, rows)), random.random(rows), random.lognormal(size=rows)
    scores[0, :4], selected = [-1000, 1000, -40, 40], (np.arange(rows) % 9 < 8).view(np.uint8)
    arguments = (Loss.INTENSITY, 0.0, np.ones((1, 2)), scores, labels, exposures, selected)
    gradients = gradients_on(device, *arguments)[0][0]
    assert gradients.tobytes() == gradients_on(CpuDevice(), *arguments)[0].tobytes()

    events = exposures[4:] * np.logaddexp(0, scores[:, 4:] + [[-step], [0], [step]])
    low, middle, high = (1 - labels[4:]) * events - labels[4:] * np.log(-np.expm1(-events))
    expected = np.column_stack([(high - low) / (2 * step), (high - 2 * middle + low) / step**2])
    np.testing.assert_allclose(gradients[4:], expected * selected[4:, None], rtol=1e-5, atol=1e-6)
    limits = np.where(scores[0, :4] < 0, -labels[:4], (1 - labels[:4]) * exposures[:4])
    np.testing.assert_allclose(gradients[:4], np.column_stack([limits, np.zeros(4)]), atol=1e-5)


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


def test_position_biases_are_added_to_the_scores_that_are_ranked(device):
    random, starts = np.random.default_rng(4), np.array([3, 10, 50, 120])
    scores, labels = random.normal(size=(1, 120)), random.integers(0, 4, 120).astype(float)
    positions, biases = random.integers(0, 7, 120, np.int32), random.normal(size=7)

    def gradients_of(on, scores, bias):
        rules = RankRules(on.put(2.0 ** np.arange(4) - 1), on.put(1 / np.log2(2 + np.arange(120))), 30, 1.0, True)
        inputs, gradients = RowInputs(on.put(scores), on.put(labels), None), on.zeros((1, 120, 2), np.float32)
        on.kernels.rank_gradients(rules, inputs, None, on.put(starts), gradients, bias)
        return on.get(gradients).tobytes()

    bias = PositionBias(device.put(2 * positions), device.put(biases))
    assert gradients_of(device, scores, bias) == gradients_of(CpuDevice(), scores + biases[positions], None)


def newton_series(scores, labels, state):
    """The gradients and hessians of rank_xendcg for one query."""
    shares, draws = np.exp(scores - scores.max()), np.array([*itertools.islice(short_draws(state), len(scores))])
    shares, merits = shares / shares.sum(), 2**labels - draws / 32768
    terms = [shares - merits / merits.sum()]
    for _ in range(2):
        scaled = terms[-1] / (1 - shares)
        terms.append(shares * (scaled.sum() - scaled))
    return np.column_stack([sum(terms), shares * (1 - shares)])


@pytest.mark.parametrize("has_scores", [True, False])
def test_xendcg_gradients_follow_the_series_and_are_the_same_bits_everywhere(device, has_scores):
    random = np.random.default_rng(5)
    sizes = np.array([1, 2, 2, 31, 32, 33, 64, 700, MOST_RANKED_ROWS, *random.integers(2, 90, 100)])
    starts, rows = 5 + np.cumsum([0, *sizes]), sizes.sum() + 9
    scores = random.normal(0, 2, (1, rows)) if has_scores else np.zeros((1, 1))
    scores[0, 6:7] = 900  # This row's share is rounded to 1.
    labels, weights = random.choice([0.0, 0, 0, 1, 2, 7, 30], rows), random.uniform(0.5, 2, rows)
    selected = np.pad(np.repeat(np.arange(len(sizes)) % 10 != 9, sizes), (5, 4)).view(np.uint8)
    states = random.integers(0, 2**32, len(sizes), np.uint32)

    def gradients_of(on):
        gradients, inputs = on.zeros((1, rows, 2), np.float32), RowInputs(*map(on.put, (scores, labels, weights)))
        on.kernels.xendcg_gradients(on.put(states), inputs, on.put(selected), on.put(starts), gradients)
        return on.get(gradients)[0]

    gradients = gradients_of(device)
    assert gradients.tobytes() == gradients_of(CpuDevice()).tobytes()
    assert np.abs(gradients).max() < 10
    assert not gradients[:6].any()
    for query, state in zip(map(slice, starts[2:-1], starts[3:]), states[2:].tolist(), strict=True):
        expected = newton_series(np.broadcast_to(scores[0], rows)[query], labels[query], state)
        np.testing.assert_allclose(gradients[query], expected * (weights * selected)[query, None], rtol=1e-5, atol=1e-6)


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


def test_residuals_may_be_those_of_the_labels_roots(device):
    inputs = RowInputs(device.put(np.full((1, 3), -3.0)), device.put(np.array([-4.0, -2.25, 0.25])), None)
    rows = (device.zeros(3, np.int32), device.zeros(1, np.int32), inputs, 0, Weighing(False, 1.0, takes_root=True))
    counted = counted_keys(device, functools.partial(device.kernels.count_residuals, *rows), 1)
    assert counted == [[[2, 1]], [[1, 3.5]], [[1.5, 3.5]]]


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


def test_queries_are_dropped_whole_unless_the_bag_draws_their_first_row(device):
    random, first_row, bag = np.random.default_rng(6), 5_000_000_000, Bag(2**63 + 7, 1 << 31)
    starts = first_row + np.cumsum(random.integers(1, 50, 400))
    rows = range(int(starts[0]) + 1, int(starts[-1]) + 3)
    gradients = device.put(np.ones((2, rows.stop - first_row + 5, 2), np.float32))
    nodes, scales = device.empty((1, 400), np.int32), device.put(np.ones((1, 2), np.float32))
    sums = device.zeros((1, 2), np.int64), device.zeros(1, np.int64)
    device.kernels.start_trees(nodes, RowDraw(device.put(starts), None, bag), gradients[:1, :400], scales, *sums)
    is_dropped = np.zeros(gradients.shape[1], bool)
    is_dropped[np.array(rows) - first_row] = device.get(nodes)[0, starts.searchsorted(rows, "right") - 1]
    device.kernels.thin_queries(gradients, first_row, device.put(starts), rows, bag)
    expected = np.where(is_dropped[:, None], np.float32([0.0, -0.0]), np.float32(1))
    assert device.get(gradients).tobytes() == expected.tobytes() * 2
    assert 0.4 < is_dropped.mean() < 0.6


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

import copy
import math
import queue
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oocgbm.errors import InputError, ParameterError
from oocgbm.metrics.checks import check_metric_labels, check_metrics
from oocgbm.metrics.evaluate import evaluate_metrics
from oocgbm.metrics.settings import MetricSettings
from oocgbm.params import Params
from oocgbm.runtime.team import ALONE, Team
from oocgbm.selection import RowRange
from oocgbm.training_data.targets import Targets

AUC = {"objective": "binary", "metric": "auc"}
AREAS = {"objective": "binary", "metric": "auc,average_precision"}
ENTROPIES = {"objective": "cross_entropy", "metric": "cross_entropy,kullback_leibler"}
OF_TWO_CLASSES = "auc,average_precision,binary_logloss,binary_error"
OF_ANY_LABELS = f"l2,rmse,l1,r2,huber,fair,quantile,mape,poisson,tweedie,{OF_TWO_CLASSES}"
OF_PROBABILITIES = f"{OF_ANY_LABELS},cross_entropy,kullback_leibler"
OF_POSITIVE_LABELS = "gamma,gamma_deviance,poisson,tweedie,mape,r2"
OF_CLASSES = {"num_class": 4, "metric": "multi_logloss,auc_mu,multi_error"}
COSTS = [9, 1, 2, 0.25, 1, 0, 5, 1, 0.75, 2, 0, -1, 4, 1, 3, 0]
SHAPES = {"alpha": 0.3, "fair_c": 2.5, "tweedie_variance_power": 1.2, "sigmoid": 0.7}
# The parameters, and the kind of labels.
PROBLEMS = {
    **{
        objective: ({"objective": objective, "metric": OF_ANY_LABELS}, "real")
        for objective in ("regression", "regression_l1", "huber", "fair", "quantile", "mape", "custom")
    },
    **{
        objective: ({"objective": objective, "metric": OF_POSITIVE_LABELS, **SHAPES}, "positive")
        for objective in ("poisson", "gamma", "tweedie")
    },
    "binary": ({"objective": "binary", "metric": OF_PROBABILITIES, **SHAPES}, "binary"),
    "lambdarank": ({"objective": "lambdarank", "metric": OF_PROBABILITIES, **SHAPES}, "binary"),
    "cross_entropy": ({"objective": "cross_entropy", "metric": OF_PROBABILITIES, **SHAPES}, "probability"),
    "multiclass": ({"objective": "multiclass", **OF_CLASSES}, "class"),
    "multiclassova": ({"objective": "multiclassova", **OF_CLASSES, **SHAPES, "auc_mu_weights": COSTS}, "class"),
    "custom classes": ({"objective": "custom", **OF_CLASSES, "multi_error_top_k": 2}, "class"),
}
LABELS = {
    "real": lambda noisy: noisy[0],
    "positive": lambda noisy: np.exp(noisy[0]),
    "binary": lambda noisy: noisy[0] > 0,
    "probability": lambda noisy: np.clip(noisy[0] / 3, 0, 1),
    "class": lambda noisy: noisy.argmax(axis=0),
}


class Rows:
    """Gives its blocks in buffers that it then spoils, as a pager reuses them."""

    def __init__(self, scores, labels, weights=None, block_rows=(10**9,)):
        self.columns = np.atleast_2d(scores).astype(float), np.array(labels, float), weights
        self.block_rows = block_rows
        self.passes = 0

    def __call__(self):
        self.passes += 1
        start, number = 0, self.passes
        while start < len(self.columns[1]):
            stop = start + self.block_rows[number % len(self.block_rows)]
            block = [None if column is None else np.array(column[..., start:stop]) for column in self.columns]
            yield tuple(block)
            block[0][:] = block[1][:] = -7
            start, number = stop, number + 1


class ThreadTeam(Team):
    def __init__(self, rank, mail):
        self.rank, self.size, self.mail = rank, len(mail), mail

    def exchange(self, parts):
        for peer, part in enumerate(parts):
            self.mail[peer][self.rank].put(copy.deepcopy(part))
        return [box.get(timeout=60) for box in self.mail[self.rank]]


def settings_of(params):
    return MetricSettings.from_params(Params.parse(params))


def evaluate(params, rows, memory=1 << 28, threads=1, team=ALONE):
    return evaluate_metrics(settings_of(params), rows, memory=memory, threads=threads, team=team)


def make_problem(name, rows, weighted):
    random = np.random.default_rng(1)
    params, kind = PROBLEMS[name]
    classes = params.get("num_class", 1)
    scores = random.normal(size=(classes, rows))
    scores[:, ::3] = scores[:, ::3].round()
    labels = LABELS[kind](scores + random.normal(size=scores.shape))
    if kind != "positive":  # where such rows would drown the others
        scores[:, :20] = random.choice([-300.0, 300.0], (classes, 20))
    # LightGBM's average_precision is NaN if the top rows weigh nothing.
    weights = random.lognormal(0, 3, rows) * ((random.random(rows) < 0.9) | (scores[0] == scores[0].max()))
    return scores, labels.astype(np.float32), weights.astype(np.float32).astype(float) if weighted else None


def lightgbm_results(params, scores, labels, weights=None):
    scores, labels = np.atleast_2d(scores).astype(float), np.array(labels, float)
    data = lightgbm.Dataset(
        scores.T, labels, weight=weights, init_score=scores.ravel(), group=[len(labels)], params={"verbose": -1}
    )
    results = [tuple(result)[1:4] for result in lightgbm.Booster(params | {"verbose": -1}, data).eval_train()]
    # LightGBM's library maximises r2, but its Python package goes by a list of names that lacks it.
    return [
        (name, pytest.approx(value, rel=1e-11, nan_ok=True), higher or name == "r2") for name, value, higher in results
    ]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_equals_lightgbm(name, weighted):
    params, (scores, labels, weights) = PROBLEMS[name][0], make_problem(name, 5000, weighted)
    assert evaluate(params, Rows(scores, labels, weights)) == lightgbm_results(params, scores, labels, weights)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 37, 4999, 200_000, 200_001])
def test_weighted_entropies_follow_lightgbms_float32_total(rows):
    scores, labels, weights = (column[..., -rows:] for column in make_problem("cross_entropy", rows + 20, True))
    weights = (weights + 0.1).astype(np.float32).astype(float)
    in_blocks = Rows(scores, labels, weights, (1, 0, 2, 1001))
    assert evaluate(ENTROPIES, in_blocks) == lightgbm_results(ENTROPIES, scores, labels, weights)


def test_weighted_entropies_leave_a_float32_total_that_has_stopped_growing():
    scores, labels, weights = np.zeros(400_000), np.ones(400_000), np.ones(400_000)
    weights[0] = 2**25
    theirs = lightgbm_results(ENTROPIES, scores, labels, weights)[0][1].expected
    assert theirs == pytest.approx(math.log(2) * weights.sum() / 2**25, rel=1e-9)  # divided by the first weight alone
    assert [value for _, value, _ in evaluate(ENTROPIES, Rows(scores, labels, weights))] == [
        pytest.approx(math.log(2), rel=1e-15)
    ] * 2


@pytest.mark.parametrize(
    ("metric", "scores", "labels"),
    [
        ("auc,average_precision", [1, 2], [0, 0]),
        ("auc,average_precision", [1, 2], [1, 1]),
        ("r2", [1, 1], [1, 1]),
        ("r2", [1, 2], [1, 1]),
        ("r2", [1e6, 1e6 + 1, 1e6 + 3], [1e6, 1e6 + 2, 1e6 + 3]),
        ("gamma,gamma_deviance,poisson,tweedie", [-1, 2], [1, 2]),
        ("gamma,gamma_deviance,poisson,tweedie", [0, 2], [1, 2]),
    ],
)
def test_corners_equal_lightgbm(metric, scores, labels):
    assert evaluate({"metric": metric}, Rows(scores, labels)) == lightgbm_results({"metric": metric}, scores, labels)


@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 0, 1], [0, 1, 2, 2, 0, 1]], ids=["all classes", "one absent"])
@pytest.mark.parametrize("score", [0.0, 0.1, 3.0, 5.0, 1e9])
def test_auc_mu_has_lightgbms_ties_at_every_size(score, labels):
    params, scores = PROBLEMS["multiclass"][0], np.zeros((4, 6))
    scores[0] = score + math.ulp(score) * np.array([0, 1, 0, 1, 1, 1])
    assert evaluate(params, Rows(scores, labels)) == lightgbm_results(params, scores, labels)


def test_auc_mu_ties_distances_that_differ_by_rounding():
    random = np.random.default_rng(4)
    params, scores, labels = PROBLEMS["multiclass"][0], random.integers(8, size=(4, 300)) / 10, np.arange(300) % 4
    assert evaluate(params, Rows(scores, labels)) == lightgbm_results(params, scores, labels)


def test_r2_knows_equal_labels_whose_mean_rounds():
    assert evaluate({"metric": "r2"}, Rows([0, 0, 0], [0.1, 0.1, 0.1])) == [("r2", 0.0, True)]


def test_tweedie_of_power_one_is_poisson():
    results = evaluate({"metric": "tweedie", "tweedie_variance_power": 1}, Rows([2, 3], [0, 4]))
    assert results == [("tweedie", pytest.approx((2 + 3 - 4 * math.log(3)) / 2), False)]


def test_results_of_queries_take_their_place():
    params, rows = Params.parse({"metric": "map,l1,ndcg"}), Rows([3.0], [1.0])
    results = evaluate_metrics(
        settings_of(params),
        rows,
        memory=0,
        threads=1,
        ranked=lambda metric: [(f"{metric}@{top}", 0.5, True) for top in (1, 3)],
    )
    assert [name for name, _, _ in results] == ["map@1", "map@3", "l1", "ndcg@1", "ndcg@3"]
    with pytest.raises(ParameterError, match="metric=map needs data with queries"):
        evaluate(params, rows)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["gamma", "cross_entropy", "multiclass"])
def test_blocks_memory_threads_and_order_change_no_bit(name, weighted):
    params = PROBLEMS[name][0]
    columns = make_problem(name, 120_000 // params.get("num_class", 1), weighted)
    expected = evaluate(params, Rows(*columns))
    assert evaluate(params, Rows(*columns), threads=3) == expected
    assert evaluate(params, Rows(*columns, (1, 0, 70_001, 16_384, 5)), 1 << 23, threads=5) == expected
    assert evaluate(params, Rows(*columns, (50_000, 777)), 500_000, threads=2) == expected
    reversed_columns = [None if column is None else column[..., ::-1] for column in columns]
    backwards = evaluate(params, Rows(*reversed_columns, (50_000, 777)), 500_000, threads=2)
    # As in LightGBM, the weighted entropies divide by a total that is rounded in row order.
    changed = [result[0] for result, other in zip(expected, backwards, strict=True) if result != other]
    assert changed == (ENTROPIES["metric"].split(",") if weighted and name == "cross_entropy" else [])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["binary", "multiclassova"])
def test_a_team_changes_no_bit(name, weighted):
    params, columns = PROBLEMS[name][0], make_problem(name, 2000, weighted)
    shares, memories = (slice(0, 0), slice(0, 1701), slice(1701, None)), (1 << 24, 60_000, 100_000)
    mail = [[queue.SimpleQueue() for _ in shares] for _ in shares]

    def member(rank):
        rows = Rows(*(None if column is None else column[..., shares[rank]] for column in columns))
        return evaluate(params, rows, memories[rank], team=ThreadTeam(rank, mail))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(member, range(3))) == [evaluate(params, Rows(*columns))] * 3


def precision_by_rows(scores, labels, weights):
    rows = list(zip(scores, labels, map(Fraction, weights), strict=True))
    total = positives = 0
    for score, _, weight in (row for row in rows if row[1] and row[2]):
        chosen = [row for row in rows if row[0] >= score]
        total += weight * sum(row[2] for row in chosen if row[1]) / sum(row[2] for row in chosen)
        positives += weight
    return float(total / positives) if positives else 1.0


def auc_by_pairs(scores, labels, weights):
    rows = list(zip(scores, labels, map(Fraction, weights), strict=True))
    won = total = 0
    for score, _, weight in (row for row in rows if row[1]):
        for other_score, _, other_weight in (row for row in rows if not row[1]):
            won += weight * other_weight * (2 * (score > other_score) + (score == other_score))
            total += 2 * weight * other_weight
    return float(won / total) if total else 1.0


@settings(max_examples=40)
@given(
    st.lists(st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0, 5e-324, 1.0, 1 + 2**-52]), min_size=1),
    st.sampled_from([1, 2, 30, 170]),
    st.sampled_from([None, 1.0, 2.0**-900, 2.0**900]),
    st.sampled_from([0, 1 << 24]),
    st.integers(0, 1000),
)
def test_auc_and_average_precision_count_every_pair(distinct_scores, rows, weight_unit, memory, seed):
    random = np.random.default_rng(seed)
    scores, labels = random.choice(distinct_scores, rows), random.integers(2, size=rows)
    weights = None if weight_unit is None else random.integers(0, 2**40, rows) * weight_unit
    (_, auc, _), (_, precision, _) = evaluate(AREAS, Rows(scores, labels, weights, (1, 64)), memory)
    columns = scores.tolist(), labels.tolist(), [1] * rows if weights is None else weights.tolist()
    assert auc == auc_by_pairs(*columns)
    assert precision == pytest.approx(precision_by_rows(*columns), rel=1e-14)


def evaluate_with_peak(params, rows, memory):
    tracemalloc.start()
    try:
        return evaluate(params, rows, memory, threads=2), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "metric", "roomy_passes"), [("binary", "average_precision", 3), ("multiclass", "auc_mu", 2)]
)
def test_other_areas_are_bounded_too(name, metric, roomy_passes):
    params, columns = PROBLEMS[name][0] | {"metric": metric}, make_problem(name, 60_000, weighted=True)
    roomy = Rows(*columns)
    expected = evaluate(params, roomy)
    assert roomy.passes == roomy_passes
    results, peak = evaluate_with_peak(params, Rows(*columns, (2000,)), 1_000_000)
    assert results == expected
    assert peak < 1_250_000


@pytest.mark.parametrize("weighted", [False, True])
def test_memory_is_bounded_and_passes_are_few(weighted):
    random = np.random.default_rng(2)
    scores, labels = random.normal(size=1_000_000), random.integers(2, size=1_000_000)
    scores[::2] = 1 + 1e-9 * scores[::2]
    weights = random.random(len(scores)) if weighted else None
    params = AUC | {"metric": "auc,binary_logloss"}
    roomy, tight = Rows(scores, labels, weights), Rows(scores, labels, weights, (10_000,))
    expected = evaluate(params, roomy)
    assert roomy.passes == 3 + weighted
    results, peak = evaluate_with_peak(params, tight, 2_000_000)
    assert results == expected
    assert peak < 2_500_000
    assert tight.passes <= (40 if weighted else 15)


def test_auc_of_a_few_distinct_scores_takes_one_pass_in_any_memory():
    rows = Rows(np.repeat([0.1, 0.2, 0.2, 0.3], 5000), np.repeat([0, 0, 1, 1], 5000))
    assert evaluate(AUC, rows, memory=0) == [("auc", 0.875, True)]
    assert rows.passes == 1


def test_auc_ranks_every_nan_highest():
    assert evaluate(AUC, Rows([math.nan, -math.nan, math.inf], [1, 0, 0])) == [("auc", 0.75, True)]


def test_auc_notices_rows_that_change_between_passes():
    random = np.random.default_rng(3)
    with pytest.raises(RuntimeError, match="changed between two passes"):
        evaluate(AUC, lambda: iter([(random.random((1, 9999)), random.random(9999).round(), None)]))


def test_no_metric_reads_nothing_and_no_weight_has_no_mean():
    rows = Rows([1.0], [0.0], np.zeros(1))
    assert evaluate({"metric": "None"}, rows) == []
    assert rows.passes == 0
    assert math.isnan(evaluate({"metric": "l2"}, rows)[0][1])


@pytest.mark.parametrize(
    ("metric", "label"),
    [
        ("multi_logloss", 7),
        ("multi_error", -1),
        ("auc_mu", 1.5),
        ("gamma", 0),
        ("gamma_deviance", -2),
        ("cross_entropy", 1.5),
        ("kullback_leibler", -0.5),
    ],
)
def test_a_bad_label_is_named(metric, label):
    classes, labels = 4 if metric in OF_CLASSES["metric"] else 1, np.array([1.0, 1.0, label])
    params = Params.parse({"objective": "custom", "num_class": classes, "metric": metric})
    message = rf"the label of row 2 \(counting from 0\) is {label}; metric={metric} needs"
    with pytest.raises(InputError, match=message):
        evaluate(params, Rows(np.zeros((classes, 3)), labels, block_rows=(2,)))
    targets = Targets("valid", np.array([0, 1, 3]), lambda start, stop: labels[start:stop], None)
    check_metric_labels(settings_of(params), targets, RowRange(0, 2))
    with pytest.raises(InputError, match=f"valid: {message}"):
        check_metric_labels(settings_of(params), targets, RowRange(2, 3))


def test_a_bad_weight_is_named():
    with pytest.raises(InputError, match="weight -1 in row 1"):
        evaluate(AUC, Rows([0, 1], [0, 1], np.array([1.0, -1.0])))


@pytest.mark.parametrize("metric", ["l2", "auc", "average_precision", "ndcg", "multi_error", "auc_mu"])
@pytest.mark.parametrize(
    ("objective", "classes"), [("binary", 1), ("custom", 1), ("custom", 2), ("multiclass", 2), ("multiclassova", 2)]
)
def test_a_metric_suits_the_objectives_that_it_does_in_lightgbm(objective, classes, metric):
    params = {"objective": objective, "num_class": classes, "metric": metric}
    try:
        lightgbm_results(params, np.zeros((classes, 2)), [0, 1])
    except lightgbm.basic.LightGBMError:
        with pytest.raises(ParameterError, match=f"metric={metric} needs"):
            check_metrics(settings_of(params))
    else:
        check_metrics(settings_of(params))


@pytest.mark.parametrize(
    ("costs", "message"), [([0, 1, 1], "has 3 numbers, and num_class=2 needs 4"), ([0, 1, 0, 0], "row 1, column 0")]
)
def test_auc_mu_weights_are_checked(costs, message):
    with pytest.raises(ParameterError, match=message):
        check_metrics(settings_of({"objective": "multiclass", "num_class": 2, "auc_mu_weights": costs}))

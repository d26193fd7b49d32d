"""Every metric against LightGBM's, however the rows are divided."""

import math

import numpy as np
import pytest

from metric_samples import PROBLEMS, Rows, evaluate, lightgbm_results, make_problem
from thread_team import run_as_team

ENTROPIES = {"objective": "cross_entropy", "metric": "cross_entropy,kullback_leibler"}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_equals_lightgbm(name, weighted):
    params, (scores, labels, weights) = PROBLEMS[name][0], make_problem(name, 5000, weighted)
    assert evaluate(params, Rows(scores, labels, weights)) == lightgbm_results(params, scores, labels, weights)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 37, 4999, 200_000])
def test_weighted_entropies_follow_lightgbms_float32_total(rows):
    scores, labels, weights = (column[..., -rows:] for column in make_problem("cross_entropy", rows + 20, True))
    weights = (weights + 0.1).astype(np.float32).astype(float)
    in_batches = Rows(scores, labels, weights, (1, 0, 2, 1001))
    assert evaluate(ENTROPIES, in_batches) == lightgbm_results(ENTROPIES, scores, labels, weights)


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


def test_r2_knows_equal_labels_whose_mean_rounds():
    assert evaluate({"metric": "r2"}, Rows([0, 0, 0], [0.1, 0.1, 0.1])) == [("r2", 0.0, True)]


def test_tweedie_of_power_one_is_poisson():
    results = evaluate({"metric": "tweedie", "tweedie_variance_power": 1}, Rows([2, 3], [0, 4]))
    assert results == [("tweedie", pytest.approx((2 + 3 - 4 * math.log(3)) / 2), False)]


def test_results_of_queries_take_their_place():
    results = evaluate({"metric": "map,l1,ndcg", "eval_at": [1, 3]}, Rows([3.0], [1.0]), queries=lambda _: iter([]))
    assert [name for name, _, _ in results] == ["map@1", "map@3", "l1", "ndcg@1", "ndcg@3"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["gamma", "cross_entropy", "multiclass"])
def test_batches_memory_threads_and_order_change_no_bit(name, weighted):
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

    def work(team):
        rows = Rows(*(None if column is None else column[..., shares[team.rank]] for column in columns))
        return evaluate(params, rows, memories[team.rank], team=team)

    assert run_as_team(3, work) == [evaluate(params, Rows(*columns))] * 3


def test_no_metric_reads_nothing_and_no_weight_has_no_mean():
    rows = Rows([1.0], [0.0], np.zeros(1))
    assert evaluate({"metric": "None"}, rows) == []
    assert rows.passes == 0
    assert math.isnan(evaluate({"metric": "l2"}, rows)[0][1])

"""AUC, average precision and AUC-mu: exact values, ties, and bounded memory."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metric_samples import PROBLEMS, Rows, evaluate, lightgbm_results, make_problem
from oocgbm_kernels.metric_records import ScoreBatch

AUC = {"objective": "binary", "metric": "auc"}
AREAS = {"objective": "binary", "metric": "auc,average_precision"}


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
        evaluate(AUC, lambda: iter([ScoreBatch(random.random((1, 9999)), random.random(9999).round())]))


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

"""The metrics' kernels on each device: LightGBM's values, and the CPU's very bits."""

import math

import lightgbm
import numpy as np
import pytest

from metric_samples import PROBLEMS, Rows, evaluate, lightgbm_results, make_problem, settings_of
from oocgbm.boosting.evaluation import SortBuffer
from oocgbm.metrics.evaluate import ScoreSource, evaluate_metrics
from oocgbm.metrics.ranking import QueryRun, ranking_metric
from oocgbm.metrics.row_sums import Workplace, sum_losses
from oocgbm.runtime.team import ALONE
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cpu.portable_math import log_of_one_plus, whole_exp, whole_log
from oocgbm_kernels.metric_records import Output, RowLoss, RowLossRules, ScoreBatch
from oocgbm_kernels.records import MOST_RANKED_ROWS

AREAS = {"objective": "binary", "metric": "auc,average_precision"}


def batches_on(device, scores, labels, weights=None, selected=None, divisor=1.0):
    """Two batches, of which the second starts inside the buffers."""
    columns = (np.array(scores, float, ndmin=2), np.array(labels, float), weights, selected)
    whole = ScoreBatch(*(None if column is None else device.put(column.copy()) for column in columns), divisor)
    return [
        batch
        for batch in (whole.part(0, len(labels) // 3), whole.part(len(labels) // 3, len(labels)))
        if len(batch.labels)
    ]


def evaluate_on(device, params, batches, on_host=None, room=1 << 24):
    place = Workplace(device, 1 << 26, 1, sort_room=SortBuffer(device, device.empty(64, np.uint8), room))
    return evaluate_metrics(settings_of(params), ScoreSource(batches.__iter__, on_host, None, {}), place)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "name", ["regression", "gamma", "binary", "cross_entropy", "multiclass", "multiclassova", "custom classes"]
)
def test_the_selected_rows_give_lightgbms_metrics(device, name, weighted):
    params, (scores, labels, weights) = PROBLEMS[name][0], make_problem(name, 3001, weighted)
    selected = (np.arange(len(labels)) % 5 != 3).astype(np.uint8)
    chosen = [None if column is None else np.compress(selected, column, -1) for column in (scores, labels, weights)]
    scores[:, 3] = math.nan
    batches = batches_on(device, 4 * scores, labels, weights, selected, divisor=4.0)
    results = evaluate_on(device, params, batches, Rows(*chosen))
    assert results == lightgbm_results(params, *chosen)
    assert results == evaluate(params, Rows(*chosen))


@pytest.mark.parametrize("room", [1 << 24, 1 << 14])
@pytest.mark.parametrize("weighted", [False, True])
def test_areas_are_the_cpus_for_crowded_tied_and_extreme_scores(device, weighted, room):
    random = np.random.default_rng(5)
    scores, labels = random.normal(size=12_000), random.integers(2, size=12_000)
    scores[:5000], scores[5000:7000] = 1 + 1e-9 * scores[:5000], scores[5000:7000].round(1)
    scores[-12:] = [0.0, -0.0, math.nan, math.inf, -math.inf, 5e-324] * 2
    weights = random.lognormal(0, 4, len(scores)) * (random.random(len(scores)) < 0.9) if weighted else None
    results = evaluate_on(device, AREAS, batches_on(device, scores, labels, weights), room=room)
    assert results == evaluate(AREAS, Rows(scores, labels, weights))


@pytest.mark.parametrize("others", [[], [math.inf], [-math.inf], [math.inf, -math.inf], [math.nan]])
def test_sums_are_exact_over_the_whole_range_of_floats(device, others):
    random = np.random.default_rng(6)
    large = np.ldexp(random.normal(size=3000), random.integers(-1070, 1000, 3000))
    values = random.permutation([*large, *-large, *random.normal(size=3000) * 1e-300, 5e-324, 0.0, *others])
    rules, place = RowLossRules(((RowLoss.LABEL, 0.0), (RowLoss.ONE, 0.0))), Workplace(device, 1 << 20, 1)
    totals = sum_losses(batches_on(device, values, values), rules, place)
    np.testing.assert_equal(totals, [sum(others) if others else math.fsum(values), len(values)])


@pytest.mark.parametrize("output", Output)
def test_every_loss_of_extreme_scores_is_the_cpus(device, output):
    losses = tuple((loss, 1.25) for loss in RowLoss)
    for score in (0.0, 1e-320, -0.3, 36.0, -699.0, 701.0, -1e300, math.inf, -math.inf, math.nan):
        columns, rules = ([[score] * 2, [0.5, -2.0]], [0, 1]), RowLossRules(losses, output, 0.7)
        on_cpu = Workplace.on_cpu(1 << 20, 1)
        expected = sum_losses(batches_on(on_cpu.device, *columns), rules, on_cpu)
        np.testing.assert_equal(
            sum_losses(batches_on(device, *columns), rules, on_cpu._replace(device=device)), expected
        )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["ndcg", "map"])
def test_the_selected_queries_give_lightgbms_ranking_metrics(device, name, weighted):
    random, params = np.random.default_rng(7), {"metric": name, "eval_at": [1, 3, 40, 5000], "verbose": -1}
    sizes = np.array([1, 2, 31, 32, 33, 700, MOST_RANKED_ROWS, *random.integers(1, 60, 100)])
    starts, is_kept = np.append(0, sizes.cumsum()), np.arange(len(sizes)) % 9 != 8
    scores, selected = random.normal(size=starts[-1]).round(1), np.repeat(is_kept, sizes)
    labels = random.integers(5, size=starts[-1]) * (random.random(starts[-1]) < 0.2) * 1.0
    weights = random.lognormal(size=starts[-1]).astype(np.float32).astype(float) if weighted else None

    def results_on(device):
        columns = (3 * scores[None], labels, weights, selected.astype(np.uint8))
        batch = ScoreBatch(*(None if column is None else device.put(column) for column in columns), 3.0)
        runs = [QueryRun(device.metric_kernels, batch, some) for some in (starts[:4], starts[3:])]
        return ranking_metric(settings_of(params), name, runs, ALONE)

    given = {"weight": weights[selected] if weighted else None, "group": sizes[is_kept], "init_score": scores[selected]}
    peer = lightgbm.Booster(params, lightgbm.Dataset(scores[selected, None], labels[selected], **given, params=params))
    assert results_on(device) == [(own[1], pytest.approx(own[2], rel=1e-11), True) for own in peer.eval_train()]
    assert results_on(device) == results_on(CpuDevice())


def test_portable_logarithms_and_powers_are_within_a_few_ulps():
    for x in (5e-324, 1e-310, 1e-20, 1e-9, 0.3, 0.7071, 1 - 1e-12, 1 + 1e-15, 2.0, 699.0, 1e17, 1.7e308):
        assert (whole_log(x), log_of_one_plus(x)) == pytest.approx((math.log(x), math.log1p(x)), rel=1e-15, abs=0)
        assert whole_exp(-x) == pytest.approx(math.exp(-x), rel=1e-15, abs=0)
    assert [whole_log(0.0), whole_log(1.0), whole_log(math.inf), whole_exp(1e3)] == [-math.inf, 0, math.inf, math.inf]

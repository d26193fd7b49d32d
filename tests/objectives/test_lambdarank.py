"""The gradients of lambdarank and the ranking metrics, apart from the engine."""

import itertools

import lightgbm
import numpy as np
import pytest

from oocgbm.metrics.ranking import ranking_metric, runs_on_host
from oocgbm.metrics.settings import MetricSettings
from oocgbm.objectives.lambdarank import lambdarank_gradients
from oocgbm.params import Params
from oocgbm.selection import RowList, RowRange
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Targets
from oocgbm.training_data.whole_queries import whole_queries
from ranking_samples import ranked_table
from thread_team import run_as_team
from training_samples import QUIET, trees_of

TABLE = ranked_table()
ROWS = len(TABLE.labels)


def targets_of(labels, weights=None):
    read_weights = None if weights is None else lambda start, stop: weights[start:stop]
    return Targets("the data", np.array([0, len(labels)]), lambda start, stop: labels[start:stop], read_weights)


def pieces_of(scores, row_ranges):
    """Spoils the scores of each row range once the next is asked for, as the engine's buffer does."""
    for rows in row_ranges:
        piece = scores[None, rows.start : rows.stop].copy()
        yield rows, piece
        piece[:] = np.nan


def results(params, table, scores, selection=None, shares=None, threads=1):
    """The gradients and the metrics. `shares` has the row ranges of each worker."""
    rows = len(scores)
    given = (
        targets_of(table.labels, table.weights),
        Queries.of_sizes(table.sizes, rows),
        selection or RowRange(0, rows),
    )
    settings = MetricSettings.from_params(Params.parse(params))
    ranking, shares, gradients = settings.objective.ranking, shares or [[range(rows)]], np.zeros((rows, 2), np.float32)

    def work(team):
        def batches():
            return whole_queries(*given, pieces_of(scores, shares[team.rank]), team)

        covered = []
        for row_range, values in lambdarank_gradients(ranking, batches(), threads):
            assert (values.dtype, values.shape) == (np.float32, (1, len(row_range), 2))
            gradients[row_range.start : row_range.stop] = values[0]
            covered += row_range
        assert sorted(covered) == list(itertools.chain(*shares[team.rank]))
        runs = {name: runs_on_host(batches(), threads) for name in ("ndcg", "map")}
        return [result for name in runs for result in ranking_metric(settings, name, runs[name], team)]

    first, *others = run_as_team(len(shares), work)
    assert all(other == first for other in others)
    return gradients, first


@pytest.mark.parametrize(
    ("options", "is_weighted"),
    [
        ({}, False),
        ({"lambdarank_truncation_level": 3, "sigmoid": 2.5, "eval_at": [1, 10, 1000]}, True),
        ({"lambdarank_norm": False, "label_gain": [0, 1, 1, 6.5, 4], "eval_at": [7], "learning_rate": 9}, True),
        ({"lambdarank_truncation_level": 1000, "label_gain": [1, 2, 3, 4, 5]}, False),
    ],
)
def test_the_gradients_grow_lightgbms_trees_and_the_metrics_are_its_own(options, is_weighted):
    table = TABLE if is_weighted else TABLE._replace(weights=None)
    params = QUIET | {"num_leaves": 7, "num_threads": 1, "metric": ["ndcg", "map"]} | options

    def train(objective):
        data = lightgbm.Dataset(table.X, table.labels, group=table.sizes, weight=table.weights)
        return lightgbm.train(params | {"objective": objective}, data, 6, keep_training_booster=True)

    theirs, ours = train("lambdarank"), train(lambda scores, _: results(options, table, scores)[0].T.copy())
    assert trees_of(ours) == trees_of(theirs)
    expected = [(name, pytest.approx(value, rel=0, abs=1e-12), True) for _, name, value, *_ in theirs.eval_train()]
    assert results(options, table, theirs.predict(table.X))[1] == expected


@pytest.mark.parametrize("seed", range(12))
def test_pieces_teams_threads_and_unselected_rows_change_no_bit(seed, monkeypatch):
    monkeypatch.setattr("oocgbm_kernels.cpu.threads._LEAST_STEPS_PER_THREAD", 100)
    monkeypatch.setattr("oocgbm.training_data.queries._PAGE_QUERIES", 5)
    monkeypatch.setattr("oocgbm_kernels.cpu.query_scores._MOST_TERM_BYTES", 200)
    random = np.random.default_rng(seed)
    scores = random.normal(size=ROWS).round(1)
    chosen = (random.random(ROWS) < (1, 0.7, 0.1)[seed % 3]) & (random.random(ROWS // 40 + 1) < 0.8).repeat(40)[:ROWS]
    sizes = np.unique(np.repeat(np.arange(len(TABLE.sizes)), TABLE.sizes)[chosen], return_counts=True)[1]
    copy = TABLE._replace(labels=TABLE.labels[chosen], weights=TABLE.weights[chosen], sizes=sizes)
    expected_gradients, expected_metrics = results({}, copy, scores[chosen])

    cuts = np.unique(np.r_[0, random.integers(0, ROWS, (3, 150)[seed % 2]), TABLE.sizes.cumsum()[::9], ROWS]).tolist()
    row_ranges = [rows for rows in map(range, cuts, cuts[1:]) if chosen[rows].any() or random.random() < 0.5]
    firsts = [0, *sorted(random.integers(0, len(row_ranges), (0, 1, 4, 24)[seed // 3])), len(row_ranges)]
    shares = [row_ranges[first:stop] for first, stop in itertools.pairwise(firsts)]
    spoiled = TABLE._replace(labels=np.where(chosen, TABLE.labels, -1e9))
    gradients, metrics = results({}, spoiled, scores, RowList(np.flatnonzero(chosen)), shares, threads=3)
    assert gradients[chosen].tobytes() == expected_gradients.tobytes()
    assert not gradients[~chosen].any()
    assert metrics == expected_metrics

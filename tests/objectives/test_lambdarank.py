"""The gradients of lambdarank and the ranking metrics, apart from the engine."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import lightgbm
import numpy as np
import pytest

import oocgbm
from oocgbm.datasets.freezing import queries_of
from oocgbm.metrics.ranking import ranking_metric
from oocgbm.metrics.settings import MetricSettings
from oocgbm.objectives.lambdarank import lambdarank_gradients
from oocgbm.objectives.objective import Objective
from oocgbm.objectives.relevance import check_relevance
from oocgbm.params import Params
from oocgbm.runtime.team import ALONE, Team
from oocgbm.selection import RowList, RowRange
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Targets
from oocgbm_kernels.cpu.portable_math import portable_log2
from oocgbm_kernels.cpu.score_order import rank_rows
from ranking_samples import ranked_table
from training_samples import QUIET, trees_of

TABLE = ranked_table()
ROWS = len(TABLE.labels)


class ThreadTeam(Team):
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier

    def exchange(self, parts):
        self._board[self.rank] = parts
        self._barrier.wait()
        received = [sent[self.rank] for sent in self._board]
        self._barrier.wait()
        return received


def targets_of(labels, weights=None):
    read_weights = None if weights is None else lambda start, stop: weights[start:stop]
    return Targets("the data", np.array([0, len(labels)]), lambda start, stop: labels[start:stop], read_weights)


def pieces_of(scores, stretches):
    """Spoils each piece once the next is asked for, as the engine's buffer does."""
    for rows in stretches:
        piece = scores[None, rows.start : rows.stop].copy()
        yield rows, piece
        piece[:] = np.nan


def results(params, table, scores, selection=None, shares=None, threads=1):
    """The gradients and the metrics. `shares` has the stretches of each member of a team."""
    rows = len(scores)
    given = (
        targets_of(table.labels, table.weights),
        Queries.of_sizes(table.sizes, rows),
        selection or RowRange(0, rows),
    )
    settings = MetricSettings.from_params(Params.parse(params))
    ranking, shares, gradients = settings.objective.ranking, shares or [[range(rows)]], np.zeros((rows, 2), np.float32)
    meeting = ([None] * len(shares), threading.Barrier(len(shares), timeout=120))

    def member(rank):
        company = {"team": ThreadTeam(rank, *meeting) if len(shares) > 1 else ALONE, "threads": threads}
        covered = []
        for stretch, values in lambdarank_gradients(ranking, *given, pieces_of(scores, shares[rank]), **company):
            assert (values.dtype, values.shape) == (np.float32, (1, len(stretch), 2))
            gradients[stretch.start : stretch.stop] = values[0]
            covered += stretch
        assert sorted(covered) == list(itertools.chain(*shares[rank]))
        return [
            result
            for name in ("ndcg", "map")
            for result in ranking_metric(settings, name, *given, pieces_of(scores, shares[rank]), **company)
        ]

    with ThreadPoolExecutor(len(shares)) as pool:
        first, *others = pool.map(member, range(len(shares)))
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
    monkeypatch.setattr("oocgbm.metrics.ranking._MOST_TERM_BYTES", 200)
    random = np.random.default_rng(seed)
    scores = random.normal(size=ROWS).round(1)
    chosen = (random.random(ROWS) < (1, 0.7, 0.1)[seed % 3]) & (random.random(ROWS // 40 + 1) < 0.8).repeat(40)[:ROWS]
    sizes = np.unique(np.repeat(np.arange(len(TABLE.sizes)), TABLE.sizes)[chosen], return_counts=True)[1]
    copy = TABLE._replace(labels=TABLE.labels[chosen], weights=TABLE.weights[chosen], sizes=sizes)
    expected_gradients, expected_metrics = results({}, copy, scores[chosen])

    cuts = np.unique(np.r_[0, random.integers(0, ROWS, (3, 150)[seed % 2]), TABLE.sizes.cumsum()[::9], ROWS]).tolist()
    stretches = [rows for rows in map(range, cuts, cuts[1:]) if chosen[rows].any() or random.random() < 0.5]
    members = [0, *sorted(random.integers(0, len(stretches), (0, 1, 4, 24)[seed // 3])), len(stretches)]
    shares = [stretches[first:stop] for first, stop in itertools.pairwise(members)]
    spoiled = TABLE._replace(labels=np.where(chosen, TABLE.labels, -1e9))
    gradients, metrics = results({}, spoiled, scores, RowList(np.flatnonzero(chosen)), shares, threads=3)
    assert gradients[chosen].tobytes() == expected_gradients.tobytes()
    assert not gradients[~chosen].any()
    assert metrics == expected_metrics


def test_rows_are_ranked_as_by_a_stable_sort():
    random = np.random.default_rng(0)
    for rows, top in itertools.product((1, 2, 63, 64, 65, 128, 129, 700), (1, 5, 16, 17, 1000)):
        scores = random.normal(size=rows).round(1)
        ranked = rank_rows(scores, top, np.empty((2, rows), np.int64))
        assert ranked.tolist() == np.argsort(-scores, kind="stable")[:top].tolist()


def test_the_portable_logarithm_is_accurate():
    for x in [1.0, 2.0, 1024.0, 1 + 1e-12, *np.exp(np.random.default_rng(0).uniform(0, 30, 300))]:
        assert portable_log2(x) == pytest.approx(math.log2(x), rel=1e-15, abs=0)


@pytest.mark.parametrize(
    ("label", "params", "ending"),
    [
        (-1, {}, "0 to 30$"),
        (1.5, {}, "0 to 30$"),
        (31, {}, "label_gain"),
        (3, {"label_gain": [0, 1, 2]}, "0 to 2; for"),
    ],
)
def test_a_label_that_is_no_relevance_is_refused_by_its_row(label, params, ending):
    targets = targets_of(np.array([0, 2, label, 1.0]))
    ranking = Objective.from_params(Params.parse(params)).ranking
    with pytest.raises(oocgbm.InputError, match=f"the data: the label of row 2 .* is {label},.*{ending}"):
        check_relevance(ranking, targets, RowRange(0, 4))
    check_relevance(ranking, targets, RowList(np.array([0, 1, 3])))


def test_queries_follow_stores_overrides_and_subsets():
    def bounds(data):
        return cloudpickle.loads(cloudpickle.dumps(queries_of(data))).bounds(range(10)).tolist()

    data = oocgbm.Dataset(np.arange(10.0)[:, None], np.zeros(10), group=[3, 1, 6], params=QUIET).construct()
    odd, stored = data.subset([1, 3, 5, 7, 9]), queries_of(data)
    assert bounds(data) == bounds(odd) == [0, 3, 4, 10]
    assert [stored.bounds(rows).tolist() for rows in (range(3, 4), range(2, 4))] == [[3, 4], [0, 3, 4]]
    assert queries_of(data.set_group([3, 1, 6])).digest() == stored.digest()
    assert queries_of(data.set_group([3, 2, 5])).digest() != stored.digest()
    assert bounds(odd) == [0, 3, 5, 10]
    assert bounds(odd.set_group([1, 3, 1])) == bounds(odd.subset([0, 4])) == [0, 3, 9, 10]
    assert queries_of(data.subset([0]).set_group(None)) is None
    assert queries_of(data.set_group(None)) is None
    with pytest.raises(oocgbm.InputError, match="add up to 9, but the data has 10 rows"):
        Queries.of_sizes(np.array([4, 5]), 10)

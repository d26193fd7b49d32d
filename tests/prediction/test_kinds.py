"""Leaves and contributions, and the ways through tables in memory."""

import itertools
import math
import re
import tracemalloc

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from lightgbm_models import KINDS, awkward_table, chain_text, model_text, train_lightgbm
from oocgbm import Booster, Dataset, InputError, ParameterError, build_store
from oocgbm.params import Params
from oocgbm.prediction.walker import Walker

TABLE, SIGNAL = awkward_table()
OPTIONS = ["pred_leaf", "pred_contrib"]
EARLY_STOP = {"pred_early_stop": True, "pred_early_stop_freq": 1, "pred_early_stop_margin": 0.7}
RICHEST = "multiclass with categories"


def pair(kind=RICHEST):
    return Booster(model_str=model_text(kind)), lightgbm.Booster(model_str=model_text(kind))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("option", OPTIONS)
def test_leaves_and_contributions_are_lightgbms(kind, option):
    ours, theirs = pair(kind)
    rows = np.vstack([TABLE[:300], *(np.full(6, value) for value in (0, 1e-36, np.nan, np.inf, -1, 1e4))])
    for data, *rounds in [(rows,), (rows[:1],), (rows, 1, 2)][: 2 if kind == "one leaf" else 3]:
        assert_close(ours.predict(data, *rounds, **{option: True}), theirs.predict(data, *rounds, **{option: True}))


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_stop_early_where_lightgbms_do(kind):
    ours, theirs = pair(kind)
    for data, options in [
        (TABLE, {}),
        (TABLE, {"pred_early_stop_freq": 2, "raw_score": True, "start_iteration": int(kind != "one leaf")}),
        (scipy.sparse.csr_matrix(TABLE), {"pred_early_stop_freq": 3}),
    ]:
        assert_close(ours.predict(data, **EARLY_STOP | options), theirs.predict(data, **EARLY_STOP | options))
    is_regression = "objective" not in KINDS[kind]
    assert np.array_equal(ours.predict(TABLE, **EARLY_STOP), ours.predict(TABLE)) == is_regression
    assert_close(Booster(EARLY_STOP, model_str=model_text(kind)).predict(TABLE), theirs.predict(TABLE))


def test_an_early_stop_outlasts_a_run_of_trees():
    predictor = pair()[0]._predictor_for(Params())
    early = predictor.kind_for(Params.parse(EARLY_STOP | {"pred_early_stop_freq": 2}))
    raw = early.blank(len(TABLE))
    for trees in (range(4), range(4, 7), range(7, 11), range(11, 12)):
        early.add(Walker(1), predictor._forest, TABLE, trees, raw)
    assert_close(early.finish(raw, 1), pair()[1].predict(TABLE, **EARLY_STOP | {"pred_early_stop_freq": 2}))


def test_contributions_are_the_shapley_values():
    """Of a game in which the features outside a coalition follow the training rows."""
    booster = Booster(model_str=train_lightgbm(np.nan_to_num(TABLE[:, :3]), SIGNAL, 1, num_leaves=40).model_to_string())
    root, row = booster.dump_model()["tree_info"][0]["tree_structure"], np.array([0.3, -1, 0.7])

    def worth(known, node=root):
        if "leaf_value" in node:
            return node["leaf_value"]
        children = node["left_child"], node["right_child"]
        if node["split_feature"] in known:
            return worth(known, children[int(row[node["split_feature"]] > node["threshold"])])
        counts = [child.get("leaf_count") or child["internal_count"] for child in children]
        return np.average([worth(known, child) for child in children], weights=counts)

    expected = [0, 0, 0, worth(())]
    for order, place in itertools.product(itertools.permutations(range(3)), range(3)):
        expected[order[place]] += (worth(order[: place + 1]) - worth(order[:place])) / math.factorial(3)
    assert_close(booster.predict(row[None], pred_contrib=True), [expected])


def test_a_deep_tree_loses_no_precision():
    """With 60 features on a path, the usual recurrence for TreeSHAP does."""
    features = " ".join(str(split % 60) for split in range(1200))
    text = re.sub("split_feature=.*", f"split_feature={features}", chain_text(1200))
    text = text.replace("idx=0", "idx=59").replace("names=x", "names=" + " ".join(f"x{n}" for n in range(60)))
    booster, rows = Booster(model_str=text.replace("[0:1]", "none " * 60)), np.full((2, 60), [[70.0], [2000]])
    assert booster.predict(rows, pred_leaf=True).tolist() == [[70], [1200]]
    np.testing.assert_allclose(booster.predict(rows, pred_contrib=True).sum(axis=1), [70, 1200], rtol=1e-10)


def test_what_cannot_be_predicted_is_refused():
    with pytest.raises(InputError, match=r"need row counts.*tree 0"):
        Booster(model_str=re.sub("internal_count=.*\n", "", chain_text(3))).predict(TABLE[:, :1], pred_contrib=True)
    with pytest.raises(ParameterError, match="choose one"):
        pair()[0].predict(TABLE, pred_leaf=True, predict_contrib=True)
    damaged = scipy.sparse.csr_matrix(TABLE)
    damaged.indices[damaged.indptr[7]] = 6
    with pytest.raises(InputError, match="row 7 has an index out of range"):
        pair()[0].predict(damaged)


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_matrices(kind):
    ours, theirs = pair(kind)
    thinned = TABLE[:400] * (np.random.default_rng(0).random((400, 6)) < 0.5)
    for matrix in (scipy.sparse.csr_matrix(thinned), scipy.sparse.csc_matrix(thinned)):
        for options in ({}, {"pred_leaf": True}):
            assert_close(ours.predict(matrix, **options), theirs.predict(matrix, **options))
        results = [booster.predict(matrix, pred_contrib=True) for booster in (ours, theirs)]
        assert type(results[0]) is type(results[1])
        for own, expected in zip(*results, strict=True) if kind == RICHEST else [results]:
            assert type(own) is type(expected)
            assert_close(own.toarray(), expected.toarray())


@pytest.mark.parametrize("options", [*({name: True} for name in OPTIONS), EARLY_STOP], ids=min)
def test_every_route_gives_the_same_bits(options, tmp_path):
    ours = pair()[0]
    expected = ours.predict(TABLE, num_threads=1, **options)
    ours.save_model(tmp_path / "model.txt")
    store = tmp_path / "store"
    build_store((TABLE, SIGNAL), store, {"input_model": tmp_path / "model.txt", "chunk_rows": 512, "verbose": -1})
    np.savetxt(tmp_path / "rows.csv", TABLE, delimiter=",")
    for data, params in [
        (TABLE, {"num_threads": 3, "host_memory": "200kB"}),
        (pd.DataFrame(TABLE), {"num_threads": 3}),
        (tmp_path / "rows.csv", {}),
        (store, {"num_threads": 2}),
        (store, {"host_memory": "55kB"}),
    ]:
        np.testing.assert_array_equal(ours.predict(data, **params, **options), expected, strict=True)
    chosen = [3, 700, 1499]
    np.testing.assert_array_equal(ours.predict(Dataset(store).subset(chosen), **options), expected[chosen])
    assert ours.predict(TABLE[:0], **options).shape == expected[:0].shape


def test_threads_that_read_a_frame_report_its_bad_rows_as_one_does(caplog):
    frame = pd.DataFrame(TABLE).astype({0: object})
    frame.iloc[[600, 1400], 0] = "?!"
    ours, theirs = pair()
    with pytest.raises(InputError, match=r"row 600\b"):
        ours.predict(frame, num_threads=3)
    leaves, contributions = (ours.predict(frame, num_threads=3, bad_rows="skip", **{name: True}) for name in OPTIONS)
    assert "2 rows could not be read" in caplog.text
    expected = theirs.predict(TABLE, pred_leaf=True)
    expected[[600, 1400]] = -1
    assert_close(leaves, expected)
    assert np.flatnonzero(np.isnan(contributions).all(axis=1)).tolist() == [600, 1400]


def test_wide_contributions_come_in_bounded_batches():
    """300 rows of them are 240 MB."""
    names = " ".join(f"x{index}" for index in range(100_000))
    text = chain_text(5).replace("idx=0", "idx=99999").replace("names=x", f"names={names}")
    booster, rows = Booster(model_str=text.replace("[0:1]", "none " * 100_000)), pd.DataFrame({"x0": np.full(300, 9)})
    params = Params.parse({"predict_contrib": True})
    booster.predict(rows[:1], pred_contrib=True)
    tracemalloc.start()
    sums = [batch.values.sum() for batch in booster._predictor_for(params).batches(rows, params)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sums) == pytest.approx(300 * 5)
    assert peak < 40e6


@pytest.mark.parametrize("width", [2, 9])
def test_the_shape_check_can_be_lifted(width, tmp_path, caplog):
    ours, theirs = pair()
    table = np.hstack([TABLE, TABLE])[:50, :width].copy()
    np.savetxt(path := tmp_path / "rows.csv", np.column_stack([SIGNAL[:50], table]), delimiter=",")
    for data in (table, scipy.sparse.csr_matrix(table), path):
        with pytest.raises(InputError, match="columns, but the model has 6"):
            ours.predict(data)
        assert_close(*(booster.predict(data, predict_disable_shape_check=True) for booster in (ours, theirs)))
    assert ("count as zero" in caplog.text) == (width < 6)


def test_without_the_shape_check_an_absent_name_is_zero():
    theirs = train_lightgbm(TABLE, SIGNAL, 2, {"feature_name": list("abcdef")})
    frame = pd.DataFrame(TABLE, columns=list("abcdef"))
    predictions = Booster(model_str=theirs.model_to_string()).predict(
        frame[list("fedca")], predict_disable_shape_check=True
    )
    assert_close(predictions, theirs.predict(frame.assign(b=0)))

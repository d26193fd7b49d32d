import lightgbm
import numpy as np
import pandas as pd
import pytest

from lightgbm_models import awkward_table, train_lightgbm
from oocgbm import Booster, Dataset, InputError, build_store
from oocgbm.model.text_reader import parse_model

TABLE, SIGNAL = awkward_table()
NAMES = ["a", "b c", "d", "e", "f", "constant"]
CLASSES = np.digitize(SIGNAL, [1, 2])
REGRESSIONS = ["regression", "regression_l1", "huber", "fair", "quantile", "mape"]


def load(theirs):
    return Booster(model_str=theirs.model_to_string())


def probes(theirs):
    """Ordinary rows, and rows of values at and beside the thresholds and every special case."""
    thresholds = np.concatenate([tree.threshold for tree in parse_model(theirs.model_to_string()).trees])
    special = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-36, -1e-36, -0.5, -1, 1.5, 31, 32, 64, 96, 1e4, 2e9]
    values = [*thresholds, *np.nextafter(thresholds, np.inf), *np.nextafter(thresholds, -np.inf), *special * 20]
    return np.vstack([awkward_table(500, seed=1)[0], np.random.default_rng(0).choice(values, (1500, 6))])


def assert_same_both_ways(theirs):
    ours, table = load(theirs), probes(theirs)
    np.testing.assert_array_equal(ours.predict(table, raw_score=True), theirs.predict(table, raw_score=True))
    for rounds in ({}, {"start_iteration": 2, "num_iteration": 3}):
        np.testing.assert_allclose(ours.predict(table, **rounds), theirs.predict(table, **rounds), 1e-12, strict=True)
    reloaded = lightgbm.Booster(model_str=ours.model_to_string())
    np.testing.assert_array_equal(reloaded.predict(table), theirs.predict(table))


@pytest.mark.parametrize(
    ("params", "labels"),
    [
        *(({"objective": name, "reg_sqrt": True}, SIGNAL) for name in REGRESSIONS),
        ({"objective": "regression"}, SIGNAL),
        *(({"objective": name}, np.exp(SIGNAL)) for name in ("poisson", "gamma", "tweedie")),
        *(({"objective": name, "sigmoid": 0.7}, SIGNAL > 2) for name in ("binary", "xentropy", "xentlambda")),
        *(({"objective": name, "num_class": 3, "sigmoid": 2}, CLASSES) for name in ("multiclass", "multiclassova")),
        *(({"objective": name, "dataset": {"group": [30] * 50}}, CLASSES) for name in ("lambdarank", "rank_xendcg")),
        ({"objective": lambda scores, data: (scores - SIGNAL, np.ones_like(scores))}, SIGNAL),
        ({"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}, SIGNAL > 2),
        ({"boosting": "dart"}, SIGNAL),
        ({"zero_as_missing": True}, SIGNAL),
        ({"use_missing": False}, SIGNAL),
        ({"dataset": {"categorical_feature": [3, 4]}, "min_data_per_group": 5, "cat_smooth": 1}, SIGNAL),
        ({"dataset": {"categorical_feature": [3, 4]}, "min_data_per_group": 5, "zero_as_missing": True}, SIGNAL),
        ({"min_data_in_leaf": 1000}, SIGNAL),
        ({"objective": "multiclass", "num_class": 4}, CLASSES),
        ({"num_leaves": 400, "min_data_in_leaf": 1}, SIGNAL),
    ],
)
def test_predicts_as_lightgbm(params, labels):
    assert_same_both_ways(train_lightgbm(TABLE, labels, **params))


@pytest.fixture(scope="module")
def theirs():
    return train_lightgbm(TABLE, CLASSES, dataset={"feature_name": NAMES}, objective="multiclass", num_class=3)


@pytest.mark.parametrize("params", [{"num_threads": 3}, {"num_threads": 1, "host_memory": "10MB"}])
def test_layout_batches_and_threads_change_nothing(theirs, params):
    ours, table = load(theirs), TABLE.astype(np.float32)
    expected = ours.predict(table.astype(float))
    np.testing.assert_allclose(expected, theirs.predict(table), 1e-12)
    for form in (table, np.asfortranarray(table), np.repeat(table, 2, axis=1)[:, ::2], table.astype(">f8")):
        np.testing.assert_array_equal(ours.predict(form, **params), expected)
    np.testing.assert_array_equal(ours.predict(table[:1], **params), expected[:1], strict=True)
    assert ours.predict(table[:0], **params).shape == (0, 3)
    assert table.flags.writeable


def test_files_and_frames_are_matched_by_name(theirs, tmp_path):
    ours, frame = load(theirs), pd.DataFrame(TABLE, columns=NAMES)
    reordered = frame[NAMES[::-1]].drop(columns="constant")
    reordered.to_csv(tmp_path / "reordered.csv", index=False)
    reordered.to_parquet(tmp_path / "reordered.parquet")
    np.savetxt(tmp_path / "labelled.tsv", np.column_stack([CLASSES, TABLE]), delimiter="\t")
    for data in (reordered, tmp_path / "reordered.csv", tmp_path / "reordered.parquet", tmp_path / "labelled.tsv"):
        np.testing.assert_array_equal(ours.predict(data), ours.predict(TABLE))
    with pytest.raises(InputError, match="'d'"):
        ours.predict(frame.drop(columns="d"))
    with pytest.raises(InputError, match="4"):
        ours.predict(TABLE[:, :4].copy())


def make_store(path, table, names=None, **params):
    data = table if names is None else pd.DataFrame(table, columns=names)
    build_store(lambda: iter([(data, np.zeros(len(table)))]), path, {"verbose": -1, **params})
    return path


@pytest.mark.parametrize(
    ("binning", "training"),
    [
        ({}, {}),
        ({"use_missing": False}, {}),
        ({"max_bin": 1000}, {}),
        ({"min_data_in_bin": 1}, {"zero_as_missing": True, "interaction_constraints": [[0, 1, 2]]}),
    ],
)
def test_a_store_predicts_as_its_raw_values(binning, training, tmp_path):
    table = TABLE.round() if training else TABLE
    theirs = train_lightgbm(table, SIGNAL, 20, **binning, **training)
    store = make_store(tmp_path / "train", table, chunk_rows=256, **binning)
    for threads in (1, 4):
        np.testing.assert_array_equal(load(theirs).predict(store, num_threads=threads), theirs.predict(table))
    unseen = probes(theirs)
    valid = make_store(tmp_path / "valid", unseen, reference=store)
    np.testing.assert_array_equal(load(theirs).predict(valid), theirs.predict(unseen))


def test_a_stores_features_are_matched_by_name(theirs, tmp_path):
    ours = load(theirs)
    store = make_store(tmp_path / "reversed", TABLE[:, 4::-1], NAMES[4::-1])
    for data in (store, str(store), Dataset(store), Dataset(TABLE, CLASSES)):
        np.testing.assert_array_equal(ours.predict(data), ours.predict(TABLE))
    with pytest.raises(InputError, match="has no column 'a'"):
        ours.predict(make_store(tmp_path / "lacking", TABLE[:, 1:], NAMES[1:]))
    with pytest.raises(InputError, match="has 5 columns, but the model has 6"):
        ours.predict(make_store(tmp_path / "unnamed", TABLE[:, 1:]))


def test_a_one_leaf_model_needs_no_columns(tmp_path):
    ours = load(train_lightgbm(TABLE, SIGNAL * 0 + 3))
    np.savetxt(tmp_path / "rows.csv", TABLE, delimiter=",")
    for data in (make_store(tmp_path / "store", TABLE), tmp_path / "rows.csv", pd.DataFrame(TABLE)):
        assert ours.predict(data).tolist() == [3] * len(TABLE)


@pytest.mark.parametrize(
    ("trained_on", "params", "stored", "binning", "message"),
    [
        ([1, 2, 3], {}, [1, 2.5, 3.25], {}, "threshold .* is not a bin edge"),
        ([0, 1, np.nan], {}, [0, 1, np.nan], {"use_missing": False}, "parts missing values from zero"),
        ([0, 2, 1], {"zero_as_missing": True}, [0, 1, 2], {}, "zero has no bin of its own"),
        ([0, 1, 2], {"dataset": {"categorical_feature": [0]}}, [0, 1, 2], {}, "splits by category"),
    ],
)
def test_a_store_that_cannot_give_the_same_predictions_is_refused(
    trained_on, params, stored, binning, message, tmp_path
):
    theirs = train_lightgbm(np.repeat(trained_on, 200)[:, None], np.repeat([0, 1, 9], 200), **params)
    store = make_store(tmp_path / "store", np.repeat(stored, 200)[:, None], **binning)
    with pytest.raises(InputError, match=f"'Column_0'.*{message}.*bin input_model=.*reference="):
        load(theirs).predict(store)

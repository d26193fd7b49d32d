import gc
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm import Dataset, InputError, ParameterError, build_store
from oocgbm.params import Params

ROWS = 200


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(ROWS, 3))
    return features, features[:, 0] + generator.normal(size=ROWS)


@pytest.fixture
def csv(tmp_path, table):
    features, label = table
    columns = np.column_stack([features, label, np.arange(ROWS) % 3])
    np.savetxt(tmp_path / "table.csv", columns, delimiter=",", header="a,b,c,y,w", comments="")
    return tmp_path / "table.csv"


@pytest.fixture
def store(tmp_path, csv):
    build_store(csv, tmp_path / "store", {"label": "y", "weight": "w", "max_bin": 15})
    return tmp_path / "store"


def opened(dataset, reference=None, **settings):
    return dataset._open(Params.parse(settings), reference)


def test_every_kind_of_data_gives_its_shape_and_labels(table, csv, store):
    features, label = table

    def batches():
        return ((features[start : start + 64], label[start : start + 64]) for start in range(0, ROWS, 64))

    for dataset, names in [
        (Dataset(features, label.tolist(), feature_name=["x", "y", "z"]), ["x", "y", "z"]),
        (Dataset(batches), ["Column_0", "Column_1", "Column_2"]),
        (Dataset(csv, params={"label": "y"}), ["a", "b", "c", "w"]),
        (Dataset(str(store)), ["a", "b", "c", "w"]),
    ]:
        assert (dataset.num_data(), dataset.num_feature(), dataset.get_feature_name()) == (ROWS, len(names), names)
        np.testing.assert_array_equal(dataset.get_label(), label)


def test_data_is_binned_when_first_needed_and_only_once(table):
    readings = []

    def batches():
        readings.append(1)
        yield table

    dataset = Dataset(batches, params={"max_bin": 7, "use_missing": False})
    assert not readings
    store = opened(dataset, max_bins=4)
    count = len(readings)
    assert (store.binning["max_bin"], store.binning["use_missing"]) == (4, False)
    assert opened(dataset, max_bins=4, seed=9) is store
    assert dataset.construct().num_data() == ROWS
    assert len(readings) == count


def test_the_temporary_store_goes_with_the_dataset(tmp_path, table):
    dataset = Dataset(*table, params={"scratch_dir": tmp_path}).construct()
    assert len(list(tmp_path.iterdir())) == 1
    del dataset
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_the_temporary_store_goes_at_exit(tmp_path):
    program = (
        "import numpy, oocgbm, os, sys;"
        "kept = oocgbm.Dataset(numpy.eye(9), params={'scratch_dir': sys.argv[1]}).construct();"
        "assert os.listdir(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert not list(tmp_path.iterdir())


def test_failed_binning_leaves_nothing(tmp_path, table):
    dataset = Dataset(table[0], table[1][:-1], params={"scratch_dir": tmp_path})
    with pytest.raises(InputError, match="label"):
        dataset.construct()
    assert not list(tmp_path.iterdir())


def test_raw_data_is_let_go_after_binning(table):
    features = table[0].copy()
    alive = weakref.ref(features)
    dataset = Dataset(features, table[1]).construct()
    del features
    gc.collect()
    assert alive() is None
    with pytest.raises(ParameterError, match=r"max_bin=7 was given.*max_bin=255"):
        opened(dataset, max_bin=7)


def test_kept_raw_data_is_binned_again_for_other_parameters(table):
    train_set = Dataset(*table, free_raw_data=False)
    valid_set = train_set.create_valid(table[0][:50], table[1][:50]).construct()
    store = opened(train_set, max_bin=4)
    assert store.features.num_bins.max() == 4
    assert opened(valid_set, store, max_bin=4).features.same_bins(store.features)


def test_arrays_replace_the_columns_of_a_store_without_changing_it(store, table):
    dataset = Dataset(store, label=np.arange(ROWS))
    np.testing.assert_array_equal(dataset.construct()._column_reader("label")(5, 8), [5, 6, 7])
    np.testing.assert_array_equal(dataset.get_weight(), np.arange(ROWS) % 3)
    np.testing.assert_array_equal(dataset.set_weight(np.full(ROWS, 2)).get_weight(), np.full(ROWS, 2))
    assert dataset.set_weight(None).get_weight() is None
    np.testing.assert_array_equal(Dataset(store).get_label(), table[1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"label": np.ones(ROWS - 1)}, "199 values, but the data has 200 rows"),
        ({"label": np.ones((ROWS, 2))}, r"shape is \(200, 2\)"),
        ({"label": ["a"] * ROWS}, "every label is 'a'"),
        ({"weight": ["a"] * ROWS}, "must be numbers"),
        ({"group": [100, 99]}, "add up to 199, but the data has 200 rows"),
        ({"group": [200, 0]}, "query 1 has 0 rows"),
        ({"init_score": np.ones(ROWS + 1)}, "201 values, but the data has 200 rows"),
        ({"init_score": np.r_[np.ones(ROWS + 3), np.inf, np.ones(ROWS - 4)]}, "row 3 .* init_score is inf"),
        ({"label": np.r_[np.ones(ROWS - 1), np.nan]}, "row 199 .* label is missing"),
        ({"weight": np.r_[1, -1, np.ones(ROWS - 2)]}, "row 1 .* weight is -1"),
    ],
)
def test_bad_arrays_are_refused_at_the_start_or_later(store, arrays, message):
    with pytest.raises(InputError, match=message):
        Dataset(store, **arrays).construct()
    ((name, values),) = arrays.items()
    with pytest.raises(InputError, match=message):
        getattr(Dataset(store).construct(), f"set_{name}")(values)


@pytest.mark.parametrize("settings", [{}, {"max_bin": 15, "seed": 3}, {"label": "y", "weight": "w"}, {"label": 3}])
def test_a_store_accepts_what_it_was_binned_with(store, settings):
    assert opened(Dataset(store), **settings).rows == ROWS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_bin": 255}, "max_bin=255 was given.* with max_bin=15"),
        ({"use_missing": False}, "use_missing=False was given.* with use_missing=True"),
        ({"label": "a"}, "label_column=name:a was given.* with label_column=name:y"),
        ({"weight": "a"}, "weight_column=name:a was given.* with weight_column=name:w"),
        ({"ignore_column": "z"}, "ignore_column: the store has no column 'z'"),
        ({"ignore_column": "a,b,c,w"}, "leaves no feature"),
        ({"categorical_feature": "a"}, "categorical_feature=name:a was given.* without categorical_feature"),
        ({"group_column": "a"}, "group_column=name:a was given.* without group_column"),
        ({"keep_columns": "a"}, "keep_columns=name:a was given.* without keep_columns"),
        ({"label": "none"}, "label_column=name:none was given.* with label_column=name:y"),
    ],
)
def test_a_store_refuses_anything_else(store, settings, message):
    with pytest.raises(ParameterError, match=message):
        opened(Dataset(store), **settings)
    with pytest.raises(ParameterError, match=message):
        Dataset(store, params=settings).construct()


def test_a_store_keeps_its_feature_names(store):
    with pytest.raises(InputError, match="feature_name differs"):
        Dataset(store, feature_name=list("pqrs")).construct()


def test_a_validation_file_takes_the_edges_and_column_settings_of_its_reference(csv, table):
    train_set = Dataset(csv, params={"label": "y", "weight": "w", "max_bin": 5})
    valid_set = train_set.create_valid(csv)
    assert opened(valid_set).features.same_bins(opened(train_set).features)
    np.testing.assert_array_equal(valid_set.get_label(), table[1])
    np.testing.assert_array_equal(valid_set.get_weight(), np.arange(ROWS) % 3)


def test_a_validation_store_needs_the_same_edges(tmp_path, csv, store):
    build_store(csv, tmp_path / "own", {"label": "y", "weight": "w", "max_bin": 7})
    build_store(csv, tmp_path / "shared", {"reference": store})
    assert Dataset(tmp_path / "shared", reference=Dataset(store, params={"label": "y"})).num_data() == ROWS
    with pytest.raises(InputError, match=r"own does not have .* reference=.*store"):
        opened(Dataset(tmp_path / "own"), opened(Dataset(store)))


def test_reordered_columns_with_equal_edges_are_noticed():
    genotypes = np.arange(60.0).reshape(30, 2) % 3
    train_set = Dataset(genotypes, feature_name=["a", "b"])
    with pytest.raises(InputError, match="reference="):
        opened(Dataset(genotypes, feature_name=["b", "a"]).construct(), opened(train_set))


def test_every_export_exists():
    assert all(hasattr(oocgbm, name) for name in oocgbm.__all__)
    assert not hasattr(oocgbm, "no_such_name")


def test_queries_and_initial_scores_follow_the_rows(table, store):
    scores = np.arange(2.0 * ROWS).reshape(ROWS, 2)
    for data in (table[0], store):
        for given in (scores, scores.ravel("F")):
            dataset = Dataset(data, table[1], None, None, [50, 100, 50], given).construct()
            assert dataset.get_group().tolist() == [50, 100, 50]
            np.testing.assert_array_equal(dataset.get_init_score(), scores)
        part = dataset.subset(range(40, 150, 2))
        assert part.get_group().tolist() == [5, 50]
        np.testing.assert_array_equal(part.get_init_score(), scores[40:150:2])
        assert part.set_init_score(np.arange(55)).get_init_score().tolist() == list(range(55))
        assert (dataset.set_group(None).get_group(), dataset.set_init_score(None).get_init_score()) == (None, None)


def test_arrays_lose_the_rows_that_binning_skips(table):
    labels = ["Yes", None, "no", "yes"] * (ROWS // 4)
    dataset = Dataset(
        table[0], labels, init_score=np.arange(ROWS), params={"missing_label": "skip"}, free_raw_data=False
    )
    for max_bin in (7, 15):
        opened(dataset, max_bin=max_bin)
        assert (dataset.get_label()[:3].tolist(), dataset.get_init_score()[:3].tolist()) == ([1, 0, 1], [0, 2, 3])
    assert oocgbm.train({"verbosity": -1}, dataset, 1).label_classes() == ["no", "yes"]


def test_validation_labels_need_the_classes_of_the_training_labels(table):
    train_set = Dataset(table[0], ["no", "yes"] * (ROWS // 2))
    assert train_set.create_valid(table[0], ["yes"] * ROWS).construct().get_label().all()
    with pytest.raises(InputError, match=r"validation data are 'no' and 'maybe', but .* 'no' and 'yes'"):
        oocgbm.train({"verbosity": -1}, train_set, 1, [Dataset(table[0], ["no", "maybe"] * (ROWS // 2))])


def test_categorical_features_are_declared_by_name_or_number(caplog):
    frame = pd.DataFrame(np.arange(90).reshape(30, 3) % 4, columns=["2", "b", "c"])
    for dataset in (Dataset(frame, categorical_feature=["2", "b"]), Dataset(frame, categorical_feature=["2", 1])):
        assert opened(dataset).features.categorical.tolist() == [True, True, False]
        # For a pandas frame the argument beats the parameter, as in LightGBM.
        assert opened(dataset, categorical_feature="0", verbosity=0).features.categorical.tolist() == [
            True,
            True,
            False,
        ]
        assert "categorical_feature=0 gives way to the Dataset's argument" in caplog.text
        caplog.clear()
    for dataset in (
        Dataset(frame.to_numpy(), feature_name=["p,q", "r", "s"], categorical_feature=["p,q", 1]),
        Dataset(frame.to_numpy()).set_categorical_feature([0, 1]),
    ):
        assert opened(dataset).features.categorical.tolist() == [True, True, False]
        opened(dataset, categorical_feature="1,0")
        with pytest.raises(ParameterError, match="categorical_feature=0 was given"):
            opened(dataset, categorical_feature="0")
